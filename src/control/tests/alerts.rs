//! Warnings and alerts.

use super::{
    driver::{Driver, pool, running},
    simulation::{POOL, QUICK, Simulation, burst},
};
use crate::{
    model::{Alert, EventKind, ObservedWorkers, QueueFault, QueueReading},
    simulate::unnamed_workers,
};

/// The beginnings and ends of one alert so far.
fn changes(driver: &Driver, alert: Alert) -> Vec<EventKind> {
    let of_alert = driver.notified.iter().filter(|event| event.alert == Some(alert));
    of_alert.map(|event| event.kind).collect()
}

#[test]
fn an_overload_raises_two_alerts_once_and_they_end_with_it() {
    let mut sim = Simulation::of("sla = '2s'\nmax = 2", QUICK, &[burst(1.2, 400, 1.0)]);
    sim.until("both alerts fire", |sim| sim.status().alerts == [Alert::SlaMissed, Alert::AtMax]);
    sim.driver.restart();
    sim.run_to(900.0);
    for alert in [Alert::SlaMissed, Alert::AtMax] {
        assert_eq!(
            changes(&sim.driver, alert),
            [EventKind::Alert, EventKind::AlertOver],
            "{alert}"
        );
    }
    assert_eq!(sim.status().alerts, []);
}

#[test]
fn a_lost_broker_is_one_alert_for_all_pools() {
    let pools = pool("a", "sla = '5s'") + &pool("b", "sla = '5s'");
    let mut driver = Driver::new(&format!("alerts.after = '30s'\n{pools}"));
    for name in ["a", "b"] {
        driver.queues.insert(name.into(), Ok(QueueReading::default()));
        driver.set_fleet(name, running(0));
    }
    driver.broker_down = true;
    driver.run(30.0);
    assert_eq!(changes(&driver, Alert::MetricsLost), []);
    driver.run(2.0);
    assert_eq!(driver.texts_of(EventKind::Alert), ["metrics are lost: connection refused"]);
    assert_eq!(driver.status("b").alerts, [Alert::MetricsLost]);

    driver.broker_down = false;
    driver.run(60.0);
    assert_eq!(changes(&driver, Alert::MetricsLost), [EventKind::Alert]);
    driver.run(2.0);
    assert_eq!(changes(&driver, Alert::MetricsLost), [EventKind::Alert, EventKind::AlertOver]);
}

#[test]
fn a_missing_queue_gets_one_worker_and_one_warning_for_as_long_as_it_lasts() {
    let mut driver = Driver::new(&pool(POOL, "sla = '5s'"));
    let fault = QueueFault::Missing { queue: POOL.into(), vhost: "/".into() };
    driver.queues.insert(POOL.into(), Err(fault.clone()));
    driver.set_fleet(POOL, running(0));
    driver.run(60.0);
    assert_eq!(driver.desired_state(POOL).unwrap().count, 1);
    assert_eq!(driver.texts_of(EventKind::Warning), [fault.to_string()]);

    driver.queues.insert(POOL.into(), Ok(QueueReading::default()));
    driver.run(60.0);
    assert_eq!(driver.texts_of(EventKind::WarningOver), [fault.to_string()]);
}

#[test]
fn a_cluster_s_workers_that_never_consume_are_named_and_not_multiplied() {
    let mut driver = Driver::new(&pool(POOL, "sla = '5s'\nmax = 40\nstart_timeout = '30s'"));
    driver.queues.insert(POOL.into(), Ok(QueueReading { ready: 500, ..QueueReading::default() }));
    driver.set_workers(
        POOL,
        ObservedWorkers { engine_manages_replicas: true, ..unnamed_workers(running(4)) },
    );
    let warning = "no worker has taken messages for 30 s";
    driver.run(30.0);
    assert!(!driver.warns(POOL, warning));
    driver.tick();
    assert!(driver.warns(POOL, warning));
    driver.run(120.0);
    assert_eq!(driver.decision(POOL).desired, 4);
    assert!(driver.status(POOL).alerts.contains(&Alert::WorkersFailing));

    let consuming = QueueReading { ready: 500, consumers: 4, ..QueueReading::default() };
    driver.queues.insert(POOL.into(), Ok(consuming));
    driver.run(10.0);
    assert!(!driver.warns(POOL, warning) && driver.decision(POOL).desired > 4);
}
