use std::{net::IpAddr, time::Duration};

use tokio::time::Instant;

use super::{Lifecycle::*, *};
use crate::model::{Consumer, Counters, QueueActivity};

/// How old the broker's list of consumers is, in seconds.
const LIST_AGE: usize = 4;

/// Workers with the addresses 1, 2, 3 and so on, and which of them are really subscribed.
struct Pool {
    now: Instant,
    matcher: ConsumerMatcher,
    workers: Vec<TrackedWorker>,
    subscribed: Vec<bool>,
    /// The workers that get a message every second.
    busy: Vec<bool>,
    finished: Vec<u64>,
    nat: bool,
    lists: Vec<Vec<Consumer>>,
    no_delivery_for: f64,
}

fn address(index: usize) -> IpAddr {
    [10, 0, 0, index as u8 + 1].into()
}

impl Pool {
    fn new(workers: usize, nat: bool) -> Self {
        let now = Instant::now();
        let worker = |index| {
            let mut worker = TrackedWorker::new(now);
            worker.addresses = vec![address(index)];
            worker
        };
        Self {
            now,
            matcher: ConsumerMatcher::default(),
            workers: (0..workers).map(worker).collect(),
            subscribed: vec![false; workers],
            busy: vec![false; workers],
            finished: vec![0; workers],
            nat,
            lists: vec![Vec::new(); LIST_AGE],
            no_delivery_for: 0.0,
        }
    }

    /// Runs with these workers subscribed, and returns the states.
    fn run(&mut self, subscribed: &[usize], seconds: u32) -> Vec<Lifecycle> {
        self.subscribed = (0..self.workers.len()).map(|it| subscribed.contains(&it)).collect();
        for _ in 0..seconds {
            self.step();
        }
        self.workers.iter().map(TrackedWorker::state).collect()
    }

    fn step(&mut self) {
        self.now += Duration::from_secs(1);
        self.no_delivery_for += 1.0;
        let mut list = Vec::new();
        for index in (0..self.workers.len()).filter(|&index| self.subscribed[index]) {
            if self.busy[index] {
                self.finished[index] += 1;
                self.no_delivery_for = 0.0;
            }
            list.push(Consumer {
                address: if self.nat { [192, 168, 0, 1].into() } else { address(index) },
                unacked: Some(1),
                counters: Some(Counters { finished: self.finished[index], ..Counters::default() }),
            });
        }
        let consumers = list.len() as u32;
        self.lists.push(list);
        let activity = QueueActivity {
            consumers,
            subscribed_workers: consumers,
            max_subscribed_workers: consumers,
            no_delivery_for: self.no_delivery_for,
            ..QueueActivity::default()
        };
        let list = self.lists.remove(0);
        let is_fetched = self.matcher.list_interval(self.now, &self.workers).is_some();
        let mut workers: Vec<_> = self.workers.iter_mut().collect();
        self.matcher.update(self.now, &mut workers, Some(activity), is_fetched.then_some(&list));
    }

    fn signal(&mut self, index: usize) {
        self.workers[index].record_signal(self.now);
    }

    fn may_have_begun_job_within(&self, index: usize, seconds: u64) -> bool {
        self.workers[index].may_have_begun_job_within(Duration::from_secs(seconds), self.now)
    }
}

#[test]
fn a_worker_boots_until_its_own_address_has_a_consumer() {
    let mut pool = Pool::new(3, false);
    assert_eq!(pool.run(&[], 30), [Booting; 3]);
    assert_eq!(pool.run(&[2], 6), [Booting, Booting, Consuming]);
    assert!(!pool.workers[0].has_consumed());
    assert_eq!(pool.run(&[0, 1, 2], 1), [Consuming; 3], "the number alone proves it");
}

#[test]
fn the_consumer_of_a_draining_worker_is_not_credited_to_a_booting_one() {
    for nat in [false, true] {
        let mut pool = Pool::new(3, nat);
        pool.run(&[0, 1], 20);
        pool.signal(1);
        assert_eq!(pool.run(&[0, 1], 30), [Consuming, Draining, Booting]);
        assert_eq!(pool.run(&[0], 15), [Consuming, Unsubscribed, Booting]);
        assert_eq!(pool.run(&[0, 2], 1), [Consuming, Unsubscribed, Consuming]);
    }
}

#[test]
fn a_worker_that_loses_its_consumer_stops_counting_until_it_has_one_again() {
    for nat in [false, true] {
        let mut pool = Pool::new(1, nat);
        pool.run(&[0], 20);
        assert_eq!(pool.run(&[], 2), [Consuming], "it may reconnect at once");
        assert_eq!(pool.run(&[], 1), [Disconnected]);
        assert_eq!(pool.run(&[0], 1), [Consuming]);
    }
}

#[test]
fn of_several_workers_the_address_tells_which_has_lost_its_consumer_and_else_the_oldest_is_taken() {
    for (nat, seconds, expected) in [
        (false, 5, [Consuming, Disconnected, Consuming]),
        (true, 13, [Disconnected, Consuming, Consuming]),
    ] {
        let mut pool = Pool::new(3, nat);
        pool.run(&[0, 1, 2], 20);
        assert_eq!(pool.run(&[0, 2], seconds), expected);
        assert_eq!(pool.run(&[0, 2], 60), expected);
    }
}

#[test]
fn a_draining_worker_that_finishes_more_than_it_held_ignores_its_signal() {
    let mut pool = Pool::new(2, false);
    pool.run(&[0, 1], 20);
    pool.busy[0] = true;
    pool.signal(0);
    pool.signal(1);
    assert_eq!(pool.run(&[0, 1], 20), [IgnoringSignal, Draining]);
}

#[test]
fn a_job_can_begin_only_in_a_worker_that_is_subscribed_while_messages_are_delivered() {
    for (nat, quiet_worker_is_told_apart) in [(false, true), (true, false)] {
        let mut pool = Pool::new(2, nat);
        pool.run(&[0, 1], 20);
        assert!(!pool.may_have_begun_job_within(1, 3600), "nothing has ever been delivered");

        pool.busy[0] = true;
        pool.signal(1);
        pool.run(&[0, 1], 60);
        assert!(pool.may_have_begun_job_within(0, 10));
        assert_eq!(pool.may_have_begun_job_within(1, 40), !quiet_worker_is_told_apart);

        pool.run(&[0], 60);
        assert!(!pool.may_have_begun_job_within(1, 40));
    }
}
