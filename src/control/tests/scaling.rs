//! Scaling to an SLA, against simulated workers.

use super::{
    driver::{Driver, pool, running},
    simulation::{POOL, QUICK, Simulation, burst, steady},
};
use crate::{
    model::{
        Counters, CriticalTimeSource, EventKind, HistoryRecord, Limit, QueueReading, QueueStats,
        ScaleOutcome, TimingReport,
    },
    simulate::{Counting, Message, Setup},
};

/// A job every 2 s throughout, and a burst every 30 s from second 10 on. All take 2 s.
fn trickle_with_bursts(bursts: u32, size: usize) -> Vec<Vec<Message>> {
    let mut messages = vec![steady(0.1, 10.0 + 30.0 * f64::from(bursts), 0.5, 2.0)];
    messages.extend((0..bursts).map(|index| burst(10.2 + 30.0 * f64::from(index), size, 2.0)));
    messages
}

#[test]
fn the_very_first_burst_keeps_the_sla_with_nothing_learned() {
    let mut sim = Simulation::of("sla = '25s'", QUICK, &[burst(5.2, 50, 2.0)]);
    sim.until("all are finished", |sim| sim.finished() == 50);
    assert!(sim.p95(0.0) < 25.0, "{}", sim.p95(0.0));
}

#[test]
fn bursts_that_need_ten_workers_keep_the_sla_from_zero_and_back() {
    let mut sim = Simulation::of("sla = '30s'\nmax = 25", QUICK, &trickle_with_bursts(2, 160));
    let mut peak = 0;
    sim.throughout(100.0, "at most max", |sim| {
        peak = peak.max(sim.fleet().size());
        peak <= 25
    });
    assert_eq!(sim.finished(), 355);
    assert!(peak >= 10 && sim.p95(0.0) < 30.0, "{peak} workers, p95 {}", sim.p95(0.0));
    sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
}

#[test]
fn a_burst_keeps_the_sla_with_either_api_or_none() {
    for counting in [Counting::Prometheus, Counting::Management, Counting::None] {
        let setup = Setup { counting, ..QUICK };
        let mut sim = Simulation::of("sla = '20s'", setup, &trickle_with_bursts(1, 40));
        sim.until("all are finished", |sim| sim.finished() == 60);
        assert!(sim.p95(0.0) < 20.0, "{counting:?}: {}", sim.p95(0.0));
        sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
        let status = sim.status();
        if counting == Counting::None {
            assert_eq!(status.in_flight, None);
        } else {
            assert_eq!(status.in_flight, Some(0));
            assert!(status.critical_time.p95.is_some());
        }
    }
}

#[test]
fn a_backlog_that_no_one_could_clear_in_time_gets_exactly_max() {
    let mut sim = Simulation::of("sla = '2s'\nmax = 3", QUICK, &[burst(0.0, 500, 1.0)]);
    sim.until("three run", |sim| sim.fleet().running == 3);
    sim.throughout(15.0, "three stay", |sim| sim.fleet().size() == 3);
    assert_eq!(sim.driver.decision(POOL).limited_by, [Limit::Max]);
}

#[test]
fn idle_workers_go_and_the_one_in_a_long_job_stays() {
    let messages = [burst(1.2, 30, 3.0), burst(1.3, 1, 120.0)];
    let mut sim = Simulation::of("sla = '25s'\nmax = 3", QUICK, &messages);
    sim.until("three run", |sim| sim.fleet().running == 3);
    sim.until("one is left", |sim| sim.fleet().size() == 1);
    assert_eq!(sim.finished(), 30);
    sim.until("the long job ends", |sim| {
        assert!(sim.fleet().size() > 0 || sim.finished() == 31, "its worker was stopped");
        sim.finished() == 31
    });
}

#[test]
fn steady_arrivals_that_need_five_workers_settle_without_swinging() {
    let mut sim = Simulation::of("sla = '10s'", QUICK, &[steady(0.1, 130.0, 5.0, 0.9)]);
    sim.run_to(80.0);
    let mut sizes = Vec::new();
    sim.throughout(50.0, "4 to 7 workers", |sim| {
        sizes.push(sim.fleet().size());
        (4..=7).contains(&sim.fleet().size())
    });
    assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 2, "{sizes:?}");
    sim.until("all are finished", |sim| sim.finished() == 650);
    assert!(sim.p95(80.0) < 10.0, "{}", sim.p95(80.0));
}

#[test]
fn a_worker_that_handles_many_messages_at_once_is_not_multiplied() {
    let setup = Setup { concurrency: 20, prefetch: 20, ..QUICK };
    let mut sim = Simulation::of("sla = '10s'\nmin = 1", setup, &[steady(3.0, 43.0, 10.0, 1.0)]);
    sim.throughout(50.0, "at most three", |sim| sim.fleet().size() <= 3);
    assert_eq!(sim.finished(), 400);
    assert!(sim.p95(0.0) < 10.0);
}

#[test]
fn one_message_every_twenty_seconds_gives_steady_estimates() {
    let mut sim = Simulation::of("sla = '10s'\nmin = 1", QUICK, &[steady(3.1, 123.0, 0.05, 2.0)]);
    sim.run_to(60.0);
    sim.throughout(40.0, "the estimates are right", |sim| {
        let status = sim.status();
        status.arrival_rate.is_some_and(|rate| (0.02..0.125).contains(&rate))
            && status.service_time.is_some_and(|time| (1.0..4.0).contains(&time))
            && sim.desired() == 1
    });
}

#[test]
fn a_pool_with_nothing_ready_and_forty_unacknowledged_is_busy() {
    let setup = Setup { concurrency: 40, prefetch: 40, ..QUICK };
    let mut sim = Simulation::of("sla = '20m'\nmax = 1", setup, &[burst(1.2, 40, 600.0)]);
    sim.until("all are in flight", |sim| sim.status().in_flight == Some(40));
    sim.throughout(100.0, "the worker stays", |sim| {
        sim.desired() == 1 && sim.fleet().draining == 0
    });
}

#[test]
fn an_auto_delete_queue_keeps_one_worker() {
    let mut sim = Simulation::of("sla = '5s'", QUICK, &[burst(1.2, 1, 0.01)]);
    sim.edit_reading = |reading| reading.stats.as_mut().unwrap().auto_delete = true;
    sim.until("the job is finished", |sim| sim.finished() == 1);
    sim.throughout(100.0, "one stays", |sim| sim.fleet().size() >= 1);
    assert_eq!(sim.driver.decision(POOL).limited_by, [Limit::AutoDelete]);
}

#[test]
fn an_unacknowledged_count_that_the_api_leaves_out_stops_no_worker() {
    let mut sim = Simulation::of("sla = '20m'", QUICK, &[burst(0.0, 1, 600.0)]);
    sim.edit_reading = |reading| reading.stats = Some(QueueStats::default());
    sim.until("the job is taken", |sim| sim.fleet().running == 1 && sim.status().ready == Some(0));
    sim.throughout(100.0, "the worker stays", |sim| {
        sim.status().in_flight.is_none() && sim.desired() >= 1 && sim.fleet().draining == 0
    });
}

#[test]
fn counters_that_the_api_leaves_out_do_not_read_as_no_traffic() {
    let setup = Setup { counting: Counting::Management, ..QUICK };
    let mut sim = Simulation::of("sla = '10s'", setup, &[steady(0.1, 100.0, 2.0, 0.1)]);
    sim.edit_reading = |reading| reading.stats.as_mut().unwrap().counters = None;
    sim.run_to(20.0);
    sim.throughout(80.0, "no rate is zero", |sim| {
        let status = sim.status();
        status.arrival_rate != Some(0.0) && status.completion_rate != Some(0.0)
    });
    sim.until("all are finished", |sim| sim.finished() == 200);
    assert!(sim.p95(0.0) < 10.0);
}

#[test]
fn workers_stay_while_the_broker_is_gone_and_that_is_said_once() {
    let mut sim = Simulation::of("sla = '5s'\nmax = 2", QUICK, &[burst(1.2, 40, 1.0)]);
    sim.until("two run", |sim| sim.fleet().running == 2);
    sim.driver.broker_down = true;
    sim.driver.events.clear();
    sim.throughout(100.0, "both stay", |sim| {
        let desired = sim.driver.desired_state(POOL).unwrap();
        sim.status().backlog.is_none() && sim.desired() == 2 && desired.scale_in_blocked
    });
    assert_eq!(sim.driver.texts_of(EventKind::Warning), ["connection refused"]);
    assert!(sim.driver.events.len() < 10, "{:?}", sim.driver.events);
    // Workers that exit because they have no broker are not replaced.
    assert_eq!(sim.driver.desired_state(POOL).unwrap().count, 0);

    sim.driver.broker_down = false;
    sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
}

#[test]
fn running_workers_are_adopted_after_a_restart_and_go_when_the_work_is_done() {
    let mut sim = Simulation::of("sla = '5s'\nmax = 3", QUICK, &[burst(1.2, 150, 1.0)]);
    sim.until("three run", |sim| sim.fleet().running == 3);
    for _ in 0..2 {
        sim.driver.restart();
        sim.throughout(15.0, "the same three stay", |sim| sim.desired() == 3);
    }
    sim.until("the pool is at zero", |sim| sim.fleet().size() == 0);
    assert_eq!(sim.finished(), 150);
}

#[test]
fn a_scale_event_is_stored_again_with_its_outcome() {
    let mut sim = Simulation::of("min = 2\nmax = 2", QUICK, &[]);
    sim.run_to(5.0);
    let stored = sim.driver.records.iter().filter_map(|record| match record {
        HistoryRecord::Event(event) => Some((event.at, event.from, event.to, event.outcome)),
        _ => None,
    });
    let at = sim.driver.events[0].at;
    assert_eq!(
        Vec::from_iter(stored),
        [(at, Some(0), Some(2), None), (at, Some(0), Some(2), Some(ScaleOutcome::Reached))]
    );
}

/// A queue that has delivered and finished this many messages, and has none left.
fn drained_queue(consumers: u32, messages: Option<u64>) -> QueueReading {
    let counters = messages.map(|count| Counters {
        delivered: count,
        finished: count,
        live: true,
        ..Counters::default()
    });
    let stats = Some(QueueStats { counters, unacked: Some(0), ..QueueStats::default() });
    QueueReading { consumers, stats, ..QueueReading::default() }
}

#[test]
fn a_pattern_s_pool_scales_to_zero_though_one_of_its_queues_has_no_counters() {
    let mut driver = Driver::new(&pool(POOL, "queue = 'orders.*'\nsla = '10s'"));
    driver.queues.insert("orders.unused".into(), Ok(drained_queue(0, None)));
    driver.set_fleet(POOL, running(1));
    for finished in 0..60 {
        let backlog = QueueReading { ready: 60 - finished, ..drained_queue(1, Some(finished)) };
        driver.queues.insert("orders.used".into(), Ok(backlog));
        driver.tick();
    }
    assert!(driver.decision(POOL).desired >= 1);

    driver.queues.insert("orders.used".into(), Ok(drained_queue(1, Some(60))));
    driver.run(120.0);

    assert_eq!(driver.decision(POOL).desired, 0);
}

#[test]
fn a_pool_whose_workers_ack_early_scales_to_zero_once_they_report_no_more_work() {
    let mut driver = Driver::new(&pool(POOL, "sla = '30s'\ncelery_events = true"));
    driver.set_fleet(POOL, running(1));
    for finished in 0..60 {
        let reading = QueueReading { reported_in_flight: 1, ..drained_queue(1, Some(finished)) };
        let report = TimingReport { critical_time: 0.6, service_time: Some(0.5) };
        driver.queues.insert(POOL.into(), Ok(reading));
        driver.reports.insert(POOL.into(), vec![report]);
        driver.tick();
    }
    assert_eq!(driver.decision(POOL).desired, 1);
    assert_eq!(driver.status(POOL).critical_time.source, CriticalTimeSource::Reported);

    driver.queues.insert(POOL.into(), Ok(drained_queue(1, Some(60))));
    driver.run(120.0);

    assert_eq!(driver.decision(POOL).desired, 0);
}
