//! Cases in which more workers would not help, and cases that only look like them.

use super::{
    driver::{Driver, pool, running},
    simulation::{POOL, QUICK, Simulation, burst, steady},
};
use crate::{
    model::{Counters, Limit, QueueReading, QueueStats, Seconds},
    simulate::{Setup, TICK},
};

/// A queue whose output a test gives as a formula. Each worker holds one message.
struct FormulaQueue {
    driver: Driver,
    workers: u32,
    /// Consumers that are not ours, and that hold no message for long.
    external_consumers: u32,
    sent: f64,
    finished: f64,
    redelivered: f64,
}

/// A pool at the end of one second.
struct Second {
    workers: u32,
    ready: u64,
    warnings: Vec<String>,
}

impl FormulaQueue {
    fn new(keys: &str) -> Self {
        let driver = Driver::new(&pool(POOL, keys));
        Self {
            driver,
            workers: 0,
            external_consumers: 0,
            sent: 0.0,
            finished: 0.0,
            redelivered: 0.0,
        }
    }

    /// Runs one tick. Up to two workers start in it.
    fn tick(&mut self) {
        let unfinished = self.sent as u64 - self.finished as u64;
        let held = (self.sent - self.finished).min(self.workers.into()) as u64;
        let finished = self.finished as u64;
        let redelivered = self.redelivered as u64;
        let counters = Counters { delivered: finished + held, finished, redelivered, live: true };
        let stats =
            QueueStats { counters: Some(counters), unacked: Some(held), ..Default::default() };
        let reading = QueueReading {
            ready: unfinished - held,
            consumers: self.workers + self.external_consumers,
            stats: Some(stats),
            ..QueueReading::default()
        };
        self.driver.queues.insert(POOL.into(), Ok(reading));
        self.driver.set_fleet(POOL, running(self.workers));
        self.driver.tick();
        self.workers = self.desired().min(self.workers + 2);
    }

    /// Runs for `seconds` without arrivals. `output` is the messages a second of so many workers.
    fn work(
        &mut self,
        seconds: Seconds,
        output: impl Fn(f64) -> f64,
        mut check: impl FnMut(&Self),
    ) {
        for _ in 0..(seconds / TICK) as u32 {
            self.finished = self.sent.min(self.finished + output(self.workers.into()) * TICK);
            self.tick();
            check(self);
        }
    }

    fn desired(&self) -> u32 {
        self.driver.decision(POOL).desired
    }

    fn warns(&self, words: &str) -> bool {
        self.driver.warns(POOL, words)
    }
}

/// Plays 30 messages a second under a 10 s SLA. `output` is the most messages a second that can be
/// finished, given the time and the workers.
fn play(seconds: u32, max: u32, output: impl Fn(f64, f64) -> f64) -> Vec<Second> {
    /// No message is finished sooner than this after it was sent.
    const SHORTEST: Seconds = 0.2;
    const RATE: f64 = 30.0;
    let mut queue = FormulaQueue::new(&format!("sla = '10s'\nmax = {max}"));
    let mut history = Vec::new();
    while queue.driver.elapsed < f64::from(seconds) {
        let time = queue.driver.elapsed;
        queue.sent = RATE * time;
        let possible = queue.finished + output(time, queue.workers.into()) * TICK;
        queue.finished = possible.min(queue.sent - RATE * SHORTEST).max(0.0);
        queue.tick();
        if time.fract() == 0.0 {
            let status = queue.driver.status(POOL);
            let ready = status.ready.unwrap();
            history.push(Second { workers: queue.workers, ready, warnings: status.warnings });
        }
    }
    history
}

fn saturated(second: &Second) -> bool {
    second.warnings.iter().any(|warning| warning.contains("is saturated"))
}

#[test]
fn workers_that_add_nothing_are_given_back_until_the_dependency_recovers() {
    // The database serves four at a time, at 0.2 s each, for ten minutes.
    let history =
        play(1200, 40, |time, workers| 5.0 * workers.min(if time < 600.0 { 4.0 } else { 99.0 }));
    let held = &history[180..600];
    assert!(held.iter().all(|second| saturated(second) && (4..=9).contains(&second.workers)));
    assert!(held.iter().any(|second| second.workers > held[0].workers), "it never probes");
    assert!(history[900..].iter().all(|second| second.warnings.is_empty() && second.ready < 300));
}

#[test]
fn a_backlog_behind_a_shared_database_takes_the_pool_to_max_and_then_back() {
    let database = |workers: f64| workers.min(4.0) / 0.3;
    let mut queue = FormulaQueue::new("sla = '10s'\nmax = 16");
    for _ in 0..10 {
        queue.sent += 4.0;
        queue.work(1.0, database, |_| {});
    }
    queue.sent += 5000.0;
    let mut reached_max = false;
    let mut given_back = false;
    queue.work(150.0, database, |queue| {
        reached_max |= queue.workers == 16;
        given_back |= reached_max && queue.workers <= 6 && queue.warns("is saturated");
    });
    assert!(given_back);
}

#[test]
fn slower_messages_are_met_with_more_workers() {
    let history = play(600, 100, |time, workers| workers * if time < 200.0 { 5.0 } else { 1.0 });
    assert!(!history.iter().any(saturated));
    assert!(history[300..].iter().all(|second| second.workers >= 28 && second.ready < 300));
}

#[test]
fn slower_messages_at_the_maximum_cost_one_short_trial_and_are_called_an_overload() {
    let history = play(600, 20, |time, workers| workers * if time < 200.0 { 5.0 } else { 1.0 });
    assert!(history[230..].iter().filter(|second| second.workers < 20).count() <= 20);
    let last = history.last().unwrap();
    let [warning] = &last.warnings[..] else { panic!("{:?}", last.warnings) };
    let number_after = |words| -> f64 {
        let rest = warning.split_once(words).unwrap().1;
        rest.split([' ', ',']).next().unwrap().parse().unwrap()
    };
    assert!(
        warning.contains(" min: ") && warning.ends_with("the backlog will not go"),
        "{warning}"
    );
    let critical_time = 10.0 + 60.0 * number_after("will miss p95 < 10s by ");
    assert!((critical_time / (last.ready as f64 / 20.0) - 1.0).abs() < 0.05, "{warning}");
    assert!(number_after("it would take ") > 30.0, "{warning}");
}

#[test]
fn workers_that_stop_finishing_do_not_drive_the_pool_to_its_maximum() {
    let output = |time, workers| if (100.0..200.0).contains(&time) { 0.0 } else { 5.0 * workers };
    let history = play(400, 200, output);
    let stuck =
        |second: &Second| matches!(&second.warnings[..], [it] if it.contains("finished none"));
    assert!(history[110..200].iter().all(|second| stuck(second) && second.workers < 30));
    assert!(history[260..].iter().all(|second| second.warnings.is_empty() && second.ready < 300));
}

#[test]
fn workers_that_have_never_finished_anything_are_named_and_not_multiplied() {
    let mut queue = FormulaQueue::new("sla = '10s'\nmax = 40");
    queue.sent = 12.0;
    queue.work(30.0, |_| 0.0, |_| {});
    assert!(queue.warns("have finished none"));
    let held_at = queue.desired();
    queue.sent += 300.0;
    queue.work(10.0, |_| 0.0, |queue| assert!(queue.desired() <= held_at));

    queue.work(60.0, |workers| 10.0 * workers, |_| {});
    let status = queue.driver.status(POOL);
    assert_eq!((status.backlog, status.warnings), (Some(0), vec![]));
}

#[test]
fn a_poison_message_starts_no_workers_and_the_warning_ends_with_it() {
    let mut queue = FormulaQueue::new("sla = '3s'");
    queue.sent = 3.0;
    queue.work(15.0, |workers| 5.0 * workers, |_| {});
    queue.sent += 1.0;
    for second in 0..40 {
        queue.redelivered += 100.0;
        queue.work(1.0, |_| 0.0, |queue| assert!(queue.desired() <= 2));
        assert!(second < 5 || queue.warns("redelivery loop"), "after {second} s");
    }
    queue.work(30.0, |workers| 5.0 * workers, |_| {});
    assert!(!queue.warns("redelivery") && queue.driver.status(POOL).backlog == Some(0));
}

#[test]
fn a_consumer_that_is_not_ours_counts_as_capacity() {
    let mut queue = FormulaQueue::new("sla = '10s'");
    queue.external_consumers = 1;
    for _ in 0..30 {
        queue.sent += 6.0;
        queue.work(1.0, |workers| 10.0 + workers, |queue| assert!(queue.desired() <= 2));
    }
    queue.work(90.0, |workers| 10.0 + workers, |_| {});
    assert_eq!(queue.desired(), 0);
}

#[test]
fn jobs_that_are_slower_than_the_limit_are_named_and_get_no_worker_each() {
    let messages = [burst(1.2, 4, 3.0), steady(20.0, 30.0, 0.3, 3.0), burst(30.2, 24, 3.0)];
    let mut sim = Simulation::of("sla = '1s'\nmax = 40", QUICK, &messages);
    sim.run_to(20.0);
    assert!(sim.driver.warns(POOL, "no number of workers can keep"));
    sim.throughout(20.0, "fewer workers than jobs", |sim| sim.desired() <= 20);
    sim.until("all are finished", |sim| sim.finished() == 31);
}

/// This holds only for a burst that falls within one window of the sustained arrival rate. A burst
/// that is spread over two windows counts as lasting traffic, and the pool scales out for it.
#[test]
fn a_backlog_that_one_worker_has_prefetched_starts_no_other_worker() {
    let setup = Setup { prefetch: 250, ..QUICK };
    let mut sim = Simulation::of("sla = '20s'\nmin = 1", setup, &[burst(19.2, 200, 2.0)]);
    sim.edit_reading = |reading| reading.stats.as_mut().unwrap().prefetch = Some(250);
    sim.throughout(39.0, "new workers would get no message", |sim| sim.desired() <= 1);
    assert!(sim.driver.warns(POOL, "a prefetch of 250"));
    let reasons = sim.status().reasons;
    assert!(reasons.iter().any(|it| it.contains("lower the prefetch to 2")), "{reasons:?}");
}

#[test]
fn a_single_active_consumer_gets_one_worker_under_an_sla_and_under_a_track_rule() {
    for keys in ["sla = 'p95 < 5s'", "track = [{ metric = 'critical_time_p95', target = '5s' }]"] {
        let mut sim = Simulation::of(keys, QUICK, &[burst(1.2, 500, 1.0)]);
        sim.edit_reading = |reading| reading.stats.as_mut().unwrap().single_active = true;
        sim.throughout(60.0, keys, |sim| sim.desired() <= 1);
        assert!(sim.desired() == 1 && sim.driver.warns(POOL, "single active consumer"), "{keys}");
    }
}

#[test]
fn scheduled_tasks_keep_their_worker_and_start_no_other() {
    let mut driver = Driver::new(&pool(POOL, "sla = '60s'"));
    let counters = Some(Counters { delivered: 20, live: true, ..Counters::default() });
    let stats = Some(QueueStats { counters, unacked: Some(20), ..QueueStats::default() });
    let reading =
        QueueReading { consumers: 1, not_due_in_workers: 20, stats, ..QueueReading::default() };
    driver.queues.insert(POOL.into(), Ok(reading));
    driver.set_fleet(POOL, running(1));
    while driver.elapsed < 120.0 {
        driver.tick();
        assert_eq!(driver.decision(POOL).desired, 1);
    }
    assert!(driver.warns(POOL, "20 tasks") && driver.status(POOL).backlog == Some(0));
    assert_eq!(driver.decision(POOL).limited_by, [Limit::DelayedMessages]);
}
