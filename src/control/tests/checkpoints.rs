//! What a pool has learned outlasts a restart and an upgrade.

use serde_json::{Value, json};

use super::{
    driver::{Driver, pool, running},
    simulation::{POOL, QUICK, Simulation, steady},
};
use crate::{
    control::{PoolCheckpoint, SavedState},
    model::{HistoryRecord, PoolStatus, QueueReading},
};

fn written_by_0_1() -> Value {
    serde_json::from_str(include_str!("../../../tests/fixtures/0.1/learned.json")).unwrap()
}

/// A pool with these keys that has just started with this checkpoint.
fn restored(keys: &str, checkpoint: Value) -> Driver {
    let checkpoints = [(POOL.into(), PoolCheckpoint::from_json(checkpoint).unwrap())].into();
    Driver::restored(&pool(POOL, keys), SavedState { checkpoints, ..SavedState::default() })
}

fn checkpoint_of(driver: &mut Driver) -> Value {
    let outputs = driver.control.checkpoint(driver.now());
    let [HistoryRecord::Learned { json, .. }] = &outputs.records[..] else {
        panic!("not one record")
    };
    serde_json::from_str(json).unwrap()
}

/// JSON numbers with about 12 significant digits, since parsing may change the last of 17.
fn rounded(value: &Value) -> Value {
    match value {
        Value::Number(number) => format!("{:.11e}", number.as_f64().unwrap()).into(),
        Value::Array(items) => items.iter().map(rounded).collect(),
        Value::Object(map) => {
            map.iter().map(|(key, value)| (key.clone(), rounded(value))).collect()
        }
        other => other.clone(),
    }
}

#[test]
fn every_figure_that_0_1_stored_is_carried_into_version_2() {
    let old = written_by_0_1();
    let expected = json!({
        "version": 2,
        "queues": ["orders"],
        "estimator": {
            "learner": old["meter"]["learner"],
            "startup": old["meter"]["startup"],
            "arrivals": old["decider"]["load"],
        },
        "controllers": [{
            "rule": null,
            "state": { "budget": old["decider"]["budget"], "reserve": old["decider"]["reserve"] },
        }],
        "signal_response": "unknown",
    });
    let migrated = checkpoint_of(&mut restored("sla = '3s'", old));
    assert_eq!(rounded(&migrated), rounded(&expected));
    let reloaded = checkpoint_of(&mut restored("sla = '3s'", migrated));
    assert_eq!(rounded(&reloaded), rounded(&expected));
}

#[test]
fn the_figures_that_0_1_showed_are_shown_in_the_first_tick() {
    let shown = include_str!("../../../tests/fixtures/0.1/learned-status.json");
    let shown: PoolStatus = serde_json::from_str(shown).unwrap();
    let mut driver = restored("sla = '3s'", written_by_0_1());
    driver.queues.insert(POOL.into(), Ok(QueueReading::default()));
    driver.set_fleet(POOL, running(0));
    driver.tick();
    let status = driver.status(POOL);
    assert!((status.service_time.unwrap() / shown.service_time.unwrap() - 1.0).abs() < 0.01);
    assert!((status.startup_time.unwrap() / shown.startup_time.unwrap() - 1.0).abs() < 1e-9);
}

#[test]
fn a_checkpoint_of_other_queues_or_of_a_later_version_is_not_used() {
    let mut driver = restored("sla = '3s'\nqueue = 'other'", written_by_0_1());
    assert_eq!(checkpoint_of(&mut driver)["estimator"]["startup"], Value::Null);

    let mut later = checkpoint_of(&mut restored("sla = '3s'", written_by_0_1()));
    later["version"] = 3.into();
    assert!(PoolCheckpoint::from_json(later).is_none());
    assert!(PoolCheckpoint::from_json(json!([1, 2])).is_none());
}

#[test]
fn a_track_rule_on_critical_time_scales_and_is_saved_as_an_sla_is() {
    let run = |keys| {
        let mut sim = Simulation::of(keys, QUICK, &[steady(0.1, 200.0, 4.0, 1.0)]);
        let mut counts = Vec::new();
        while sim.driver.elapsed < 200.0 {
            if sim.driver.elapsed == 100.0 {
                sim.driver.restart();
            }
            sim.step();
            counts.push(sim.desired());
        }
        (counts, checkpoint_of(&mut sim.driver)["controllers"].take())
    };
    let (counts, controllers) = run("sla = 'p95 < 5s'");
    let (rule_counts, rule_controllers) =
        run("track = [{ metric = 'critical_time_p95', target = '5s' }]");
    assert_eq!(rule_counts[30..], counts[30..]);
    assert_eq!(
        rule_controllers[0]["rule"],
        json!({ "percentile": 95.0, "limit": 5.0, "scale_in": true })
    );
    assert_eq!(rule_controllers[0]["state"], controllers[0]["state"]);
    assert!(controllers[0]["state"]["budget"]["all"].as_f64().unwrap() > 700.0);
}

#[test]
fn a_checkpoint_is_recorded_once_a_minute() {
    let mut sim = Simulation::of("sla = '5s'", QUICK, &[]);
    sim.run_to(181.0);
    let is_checkpoint = |record: &&HistoryRecord| matches!(record, HistoryRecord::Learned { .. });
    assert_eq!(sim.driver.records.iter().filter(is_checkpoint).count(), 3);
}
