//! Rules, schedules and the shared limit, against simulated workers.

use std::time::Duration;

use super::{
    driver::pool,
    simulation::{POOL, QUICK, Simulation, burst, steady},
};
use crate::{
    control::PoolUsage,
    model::{EventKind, Limit, QueueReading, ResourceUsage},
};

#[test]
fn tracking_backlog_per_worker_goes_from_zero_to_the_quotient_and_back() {
    let rule = "track = [{ metric = 'backlog_per_worker', target = 10, scale_in_after = '5s' }]";
    let mut sim = Simulation::of(rule, QUICK, &[burst(15.2, 5, 50.0), burst(15.3, 40, 0.01)]);
    sim.run_to(15.0);
    assert_eq!(sim.desired(), 0);
    sim.until("five run", |sim| sim.fleet().running == 5);
    sim.throughout(15.0, "five stay", |sim| sim.fleet().size() == 5);
    assert_eq!(sim.status().reasons, ["backlog per worker is 9: 5 workers for a target of 10"]);
    sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
    assert_eq!(sim.finished(), 45);
}

#[test]
fn a_step_rule_on_critical_time_adds_workers_until_it_recovers() {
    let keys = "min = 1\nmax = 30\nstep = [
        { metric = 'critical_time_p95', grain = '5s', steps = [{ when = '>= 4s', change = '+3' }] },
        { metric = 'utilization', grain = '5s', steps = [{ when = '< 5%', change = '-50%' }] }]";
    let mut sim = Simulation::of(keys, QUICK, &[steady(2.0, 92.0, 2.5, 1.0)]);
    sim.run_to(77.0);
    let settled = sim.desired();
    assert!((4..=16).contains(&settled), "{settled}");
    sim.throughout(15.0, "the count is constant", |sim| sim.desired() == settled);
    sim.until("one is left", |sim| sim.fleet().size() == 1);
    assert!(sim.p95(76.0) < 4.0, "{}", sim.p95(76.0));
    let reasons = sim.driver.texts_of(EventKind::Scale);
    assert!(reasons.iter().any(|it| it.contains("(>= 4 s): +3 makes 4 workers")), "{reasons:?}");
}

#[test]
fn tracking_cpu_spreads_a_fixed_load_and_gives_the_workers_back() {
    let keys = "min = 1\ntrack = [{ metric = 'cpu', target = '58%', scale_in_after = '20s' }]";
    let mut sim = Simulation::of(keys, QUICK, &[]);
    // For 100 s, the first two workers use a whole core each.
    let mut started_at = Vec::new();
    let mut counts = Vec::new();
    while sim.driver.elapsed < 200.0 {
        let now = sim.driver.elapsed;
        started_at.resize(sim.fleet().running as usize, now);
        let usage = started_at.iter().enumerate().map(|(index, start)| ResourceUsage {
            cpu: Some(if index < 2 && now < 100.0 { 100.0 } else { 0.0 }),
            consuming_for: Some(Duration::from_secs_f64(now - start)),
            ..ResourceUsage::default()
        });
        let usage = PoolUsage { workers: Ok(Some(usage.collect())), unsupported: Vec::new() };
        sim.driver.non_broker_metrics.usage.insert(POOL.into(), usage);
        sim.step();
        counts.push((now, sim.desired()));
    }
    assert!(counts.iter().all(|(_, count)| *count <= 4), "{counts:?}");
    assert!(counts.iter().filter(|(time, _)| (70.0..100.0).contains(time)).all(|(_, n)| *n == 4));
    assert_eq!(sim.desired(), 1);
}

#[test]
fn a_scheduled_minimum_is_consuming_when_it_begins_and_goes_when_it_ends() {
    // The test begins at 17:45 in Kathmandu.
    let keys = "sla = '60s'\nprofile = [{ name = 'rush', from = '17:47', to = '17:48', \
                timezone = 'Asia/Kathmandu', min = 3, sla = '9s' }]";
    let mut sim = Simulation::of(keys, QUICK, &[]);
    sim.step();
    assert_eq!(sim.desired(), 0);
    sim.throughout(119.5, "the default profile is in force", |sim| {
        sim.status().profile == "default"
    });
    assert_eq!(sim.fleet().running, 3);
    assert_eq!(sim.driver.decision(POOL).limited_by, [Limit::UpcomingMin]);
    sim.throughout(60.0, "the same three stay", |sim| {
        let status = sim.status();
        status.profile == "rush" && status.sla.unwrap() == "p95 < 9s" && sim.desired() == 3
    });
    sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
    assert_eq!(
        sim.driver.texts_of(EventKind::Profile),
        ["profile `rush` is now in force", "profile `default` is now in force"]
    );
}

#[test]
fn a_premium_pool_takes_workers_from_a_basic_one_only_as_they_exit() {
    let rule = "track = [{ metric = 'backlog_per_worker', target = 1, window = '1s' }]";
    let basic = pool("basic", &format!("min = 1\n{rule}"));
    let premium = pool("premium", &format!("priority = 1\n{rule}"));
    let mut sim = Simulation::new(&format!("limits.max_workers = 4\n{basic}{premium}"));
    sim.add_pool("basic", QUICK, &[burst(1.2, 20, 30.0)]);
    sim.add_pool("premium", QUICK, &[burst(15.2, 20, 30.0)]);
    sim.run_to(15.0);
    assert_eq!(sim.fleet_of("basic").running, 4);

    let mut waited_for_drain = false;
    sim.throughout(30.0, "four workers at most", |sim| {
        let reasons = sim.driver.status("premium").reasons;
        waited_for_drain |= reasons.iter().any(|it| it.starts_with("3 once draining workers"));
        let fleets = ["basic", "premium"].map(|pool| sim.fleet_of(pool));
        fleets.iter().map(|fleet| fleet.size() + fleet.draining).sum::<u32>() <= 4
    });
    assert!(waited_for_drain);
    assert_eq!([sim.fleet_of("basic").running, sim.fleet_of("premium").running], [1, 3]);
    assert!(sim.finished_in("basic") >= 3);
    assert!(sim.driver.decision("basic").is_limited_by(Limit::Shared));
}

#[test]
fn the_workers_of_a_removed_pool_count_against_the_shared_limit_until_they_are_gone() {
    let mut sim = Simulation::new(&format!("limits.max_workers = 4\n{}", pool(POOL, "sla = '2s'")));
    sim.add_pool(POOL, QUICK, &[burst(0.0, 500, 1.0)]);
    for (remaining, expected) in [(vec![None], 0), (vec![Some(3)], 1), (vec![], 4)] {
        sim.driver.removed_pool_workers = remaining;
        sim.throughout(10.0, "the limit holds", |sim| sim.desired() <= expected);
        assert_eq!(sim.desired(), expected);
    }
}

#[test]
fn rules_follow_another_queue_and_another_pool() {
    let track =
        |metric| format!("track = [{{ metric = '{metric}', per_worker = true, target = 2 }}]");
    let first = pool("first", &track("queues.in.box.ready"));
    let second = pool("second", &track("pools.first.workers"));
    let mut sim = Simulation::new(&(first + &second));
    sim.add_pool("first", QUICK, &[]);
    sim.add_pool("second", QUICK, &[]);
    sim.driver.queues.insert("in.box".into(), Ok(QueueReading { ready: 7, ..Default::default() }));
    let counts = |sim: &Simulation| ["first", "second"].map(|pool| sim.fleet_of(pool).running);
    sim.until("four and two run", |sim| counts(sim) == [4, 2]);
    sim.throughout(15.0, "they stay", |sim| counts(sim) == [4, 2]);
}

#[test]
fn a_custom_metric_that_goes_missing_stops_no_worker_and_is_named() {
    let rule =
        "track = [{ metric = 'load', per_worker = true, target = 10, scale_in_after = '3s' }]";
    let mut sim = Simulation::new(&format!("metrics.load.push = {{}}\n{}", pool(POOL, rule)));
    sim.add_pool(POOL, QUICK, &[]);
    sim.driver.non_broker_metrics.custom.insert("load".into(), Ok(Some(20.0)));
    sim.until("two run", |sim| sim.fleet().running == 2);
    sim.driver.non_broker_metrics.custom.insert("load".into(), Err("it has expired".into()));
    sim.throughout(60.0, "both stay", |sim| sim.desired() == 2);
    assert_eq!(
        sim.driver.texts_of(EventKind::Warning),
        ["metric `load` is missing: it has expired"]
    );
}
