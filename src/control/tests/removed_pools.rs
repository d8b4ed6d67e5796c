//! What is kept of a pool that is removed, and for how long.

use serde_json::Value;

use super::{
    driver::{Driver, pool},
    simulation::{POOL, QUICK, Simulation, steady},
};
use crate::{
    model::{HistoryRecord, Override, Role, Seconds},
    testing,
};

const KEYS: &str = "sla = '5s'";
const DAY: Seconds = 86_400.0;
const PAUSE: Override = Override { workers: None, until: None, above_max: false };

fn configure(driver: &mut Driver, pools: &str) {
    driver.control.set_pools(&testing::settings(pools).unwrap().pools);
}

fn pass(driver: &mut Driver, seconds: Seconds) {
    driver.run(61.0);
    driver.elapsed += seconds;
    driver.run(1.0);
}

/// A pool that has learned a service time of a second, before its first periodic checkpoint.
fn trained() -> Driver {
    let mut sim = Simulation::of(KEYS, QUICK, &[steady(0.1, 40.0, 4.0, 1.0)]);
    sim.run_to(50.0);
    assert!(sim.status().service_time.is_some_and(|time| (time - 1.0).abs() < 0.2));
    sim.driver
}

fn last_saved(driver: &Driver) -> Value {
    let saved = driver.records.iter().rev().find_map(|record| match record {
        HistoryRecord::Learned { json, .. } => Some(json),
        _ => None,
    });
    serde_json::from_str(saved.expect("nothing was saved")).unwrap()
}

#[test]
fn a_pool_that_comes_back_has_what_it_had_learned_in_memory_and_on_disk() {
    let mistyped = pool(POOL, &format!("{KEYS}\nqueue = 'mistyped'"));
    for meanwhile in ["", &mistyped] {
        let mut driver = trained();
        let before = driver.status(POOL);
        configure(&mut driver, meanwhile);
        driver.tick();
        let saved_at_removal = last_saved(&driver)["estimator"]["startup"].take();
        assert!(saved_at_removal.is_object());
        pass(&mut driver, 3600.0);

        configure(&mut driver, &pool(POOL, KEYS));
        driver.tick();
        let after = driver.status(POOL);
        assert!((after.service_time.unwrap() / before.service_time.unwrap() - 1.0).abs() < 0.05);
        assert_eq!(after.startup_time, before.startup_time);
        driver.run(61.0);
        assert_eq!(last_saved(&driver)["estimator"]["startup"], saved_at_removal);
    }
}

#[test]
fn what_a_removed_pool_had_learned_is_evicted_after_a_day() {
    let mut driver = trained();
    configure(&mut driver, "");
    pass(&mut driver, DAY);
    configure(&mut driver, &pool(POOL, KEYS));
    driver.tick();
    assert_eq!(driver.status(POOL).service_time, None);
}

#[test]
fn the_pause_of_a_removed_pool_ends_after_a_week_and_its_entry_goes_for_good() {
    let mut driver = Driver::new(&(pool("gone", KEYS) + &pool("stays", KEYS)));
    driver.set_override("gone", Some(PAUSE)).unwrap();
    driver.set_override("stays", Some(PAUSE)).unwrap();
    configure(&mut driver, &pool("stays", KEYS));

    pass(&mut driver, 6.0 * DAY);
    assert!(driver.control.is_paused("gone"));
    driver.election.role = Some(Role::Standby);
    pass(&mut driver, DAY);
    assert!(driver.control.is_paused("gone"), "the leader may have the pool");
    driver.election.role = Some(Role::Leader);
    driver.run(61.0);
    assert!(!driver.control.is_paused("gone"));

    let table_of_a_peer = driver.control.overrides().clone();
    pass(&mut driver, 7.0 * DAY);
    drop(driver.control.merge_overrides(driver.now(), table_of_a_peer));
    assert_eq!(Vec::from_iter(driver.control.overrides().keys()), ["stays"]);
    assert!(driver.control.is_paused("stays"));
}

#[test]
fn a_drained_pool_without_an_override_leaves_no_entry() {
    let mut driver = Driver::new("");
    drop(driver.control.forget_override(driver.now(), "gone"));
    assert!(driver.control.overrides().is_empty());
}
