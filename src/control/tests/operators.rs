//! Pauses, overrides, stopped services and the roles of an instance.

use chrono::TimeDelta;

use super::driver::{Driver, pool, running};
use crate::{
    control::ElectionStatus,
    model::{
        EventKind, Limit, Mode, ObservedWorkers, Override, OverrideError, QueueReading, QueueStats,
        Role,
    },
};

const POOL: &str = "orders";
const PAUSE: Override = Override { workers: None, until: None, above_max: false };

fn fixed_count(workers: u32, above_max: bool) -> Option<Override> {
    Some(Override { workers: Some(workers), until: None, above_max })
}

/// Three workers, under a policy that asks for seven.
fn pool_that_wants_seven(auto_delete: bool) -> Driver {
    let keys = "min = 2\nmax = 10\ntrack = [{ metric = 'backlog_per_worker', target = 10 }]";
    let mut driver = Driver::new(&pool(POOL, keys));
    let stats = Some(QueueStats { auto_delete, unacked: Some(3), ..QueueStats::default() });
    let reading = QueueReading { ready: 65, consumers: 3, stats, ..QueueReading::default() };
    driver.queues.insert(POOL.into(), Ok(reading));
    driver.set_fleet(POOL, running(3));
    driver
}

#[test]
fn an_override_exceeds_max_only_when_told_to_and_never_deletes_a_queue() {
    for (value, auto_delete, mode, desired, max) in [
        (None, false, Mode::Automatic, 7, 10),
        (Some(PAUSE), false, Mode::Paused, 3, 10),
        (fixed_count(0, false), false, Mode::Override, 0, 10),
        (fixed_count(0, false), true, Mode::Override, 1, 10),
        (fixed_count(15, true), false, Mode::Override, 15, 15),
    ] {
        let mut driver = pool_that_wants_seven(auto_delete);
        driver.set_override(POOL, value).unwrap();
        driver.run(15.0);
        let decision = driver.decision(POOL);
        assert_eq!(
            (decision.mode, decision.desired, decision.max),
            (mode, desired, max),
            "{value:?}"
        );
        assert!(decision.min <= decision.desired, "{value:?}");
    }
}

#[test]
fn an_override_above_max_is_rejected_here_and_capped_if_it_comes_from_another_instance() {
    let mut driver = pool_that_wants_seven(false);
    let error = driver.set_override(POOL, fixed_count(15, false)).unwrap_err();
    assert!(error.to_string().starts_with("15 is above the maximum of 10"), "{error}");
    assert!(matches!(driver.set_override("other", Some(PAUSE)), Err(OverrideError::NoPool(_))));
    assert!(driver.control.overrides().is_empty());

    let mut other = Driver::new(&pool(POOL, "sla = '5s'\nmax = 20"));
    other.set_override(POOL, fixed_count(15, false)).unwrap();
    let outputs = driver.control.merge_overrides(driver.now(), other.control.overrides().clone());
    assert!(outputs.state_changed);
    driver.tick();
    let decision = driver.decision(POOL);
    assert_eq!((decision.desired, &decision.limited_by[..]), (10, &[Limit::Max][..]));
}

#[test]
fn a_pause_takes_effect_before_the_next_tick_and_lasts_through_a_restart() {
    let mut driver = pool_that_wants_seven(false);
    driver.tick();
    assert!(driver.desired_state(POOL).is_some());
    driver.set_override(POOL, Some(PAUSE)).unwrap();
    assert_eq!(driver.desired_state(POOL), None);

    driver.restart();
    driver.run(15.0);
    assert_eq!(driver.desired_state(POOL), None);
    let status = driver.status(POOL);
    assert_eq!((status.hold, status.min, status.desired), (Some(PAUSE), 2, Some(3)));
    assert_eq!(status.reasons, ["paused by an operator; 7 wanted"]);

    driver.set_override(POOL, None).unwrap();
    driver.tick();
    assert_eq!(driver.desired_state(POOL).unwrap().count, 7);
    assert_eq!(driver.texts_of(EventKind::Operator), ["paused until resumed", "resumed"]);
}

#[test]
fn an_override_ends_on_time_whatever_the_wall_clock_does() {
    for jump in [-2, 0, 2] {
        let mut driver = pool_that_wants_seven(false);
        let until = Some(driver.now().wall + TimeDelta::minutes(1));
        driver
            .set_override(POOL, Some(Override { workers: Some(1), until, above_max: false }))
            .unwrap();
        driver.wall_start += TimeDelta::hours(jump);
        driver.run(60.0);
        assert_eq!(driver.decision(POOL).mode, Mode::Override, "{jump} h");
        driver.tick();
        assert_eq!(driver.decision(POOL).mode, Mode::Automatic, "{jump} h");
        assert_eq!(driver.texts_of(EventKind::Operator)[1], "resumed, as the time is up");
    }
}

#[test]
fn a_stopped_service_stays_at_zero_even_under_an_override() {
    let mut driver = pool_that_wants_seven(false);
    driver.set_workers(POOL, ObservedWorkers { stopped: true, ..ObservedWorkers::default() });
    driver.set_override(POOL, fixed_count(5, false)).unwrap();
    driver.run(5.0);
    assert_eq!(driver.decision(POOL).mode, Mode::Stopped);
    assert_eq!(driver.desired_state(POOL).unwrap().count, 0);

    driver.set_fleet(POOL, running(1));
    driver.tick();
    assert_eq!(driver.desired_state(POOL).unwrap().count, 5);
}

#[test]
fn nothing_is_decided_before_the_role_and_the_workers_are_known() {
    let mut driver = pool_that_wants_seven(false);
    let engines = std::mem::take(&mut driver.engines);
    driver.run(5.0);
    assert!(driver.control.decision(POOL).is_none());

    driver.engines = engines;
    driver.election.role = None;
    driver.run(5.0);
    assert!(driver.control.decision(POOL).is_none());

    driver.election.role = Some(Role::Leader);
    driver.tick();
    assert!(driver.desired_state(POOL).is_some());
}

#[test]
fn a_standby_only_observes_and_logs_until_it_takes_over() {
    let mut driver = pool_that_wants_seven(false);
    driver.election = ElectionStatus { role: Some(Role::Standby), ..ElectionStatus::default() };
    driver.run(90.0);
    assert_eq!(driver.desired_state(POOL), None);
    assert_eq!(driver.status(POOL).reasons, ["left to the leader; 7 wanted here"]);
    assert!(driver.records.is_empty() && driver.notified.is_empty());

    driver.election.role = Some(Role::Leader);
    driver.tick();
    assert_eq!(driver.desired_state(POOL).unwrap().count, 7);
    assert_eq!(driver.notified[0].text(), "this instance takes over");
    assert_eq!(driver.texts_of(EventKind::Leader).len(), 2);
}

#[test]
fn an_instance_that_cannot_reach_the_lock_stops_no_worker() {
    let mut driver = pool_that_wants_seven(false);
    driver.tick();
    assert!(!driver.desired_state(POOL).unwrap().scale_in_blocked);
    driver.election.role = Some(Role::CutOff);
    driver.tick();
    assert!(driver.desired_state(POOL).unwrap().scale_in_blocked);
    assert_eq!(driver.texts_of(EventKind::Warning), [Role::CutOff.to_string()]);
}

#[test]
fn events_of_one_moment_get_distinct_timestamps() {
    let mut driver = pool_that_wants_seven(false);
    driver.set_override(POOL, Some(PAUSE)).unwrap();
    driver.set_override(POOL, None).unwrap();
    assert_eq!(driver.events[1].at - driver.events[0].at, TimeDelta::microseconds(1));
}
