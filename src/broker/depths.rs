//! Which queues to ask for their depth in each round, and what is known of the rest.
//!
//! A passive declare is fresh, but it costs a round trip and it counts as a use of the queue.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    POLL, WatchSet,
    amqp::{Session, unavailable},
    management::Queue,
    stats::Latest,
    wanted::{DEAD, DELAYED, OURS},
};
use crate::model::{Counters, QueueReading};
use crate::model::{QueueFault, matches_pattern};

/// The most queues that are asked in one round: 1,000 a second.
const BUDGET: usize = 250;
/// It costs next to nothing to ask this many in each round, whatever their SLAs.
const FEW: usize = 8;
/// A queue in which something has lately happened is asked this many times as often.
const BUSY_WEIGHT: u32 = 8;
const LATELY: Duration = Duration::from_secs(10);
/// Dramatiq has declared its delay queue by this long after the main one.
const DECLARING: Duration = Duration::from_secs(2);
/// Delayed messages that a worker has taken show as unacked within this time. Where nothing shows
/// them, a worker is kept for that time, and if they come back it is started again.
const SHOWN_WITHIN: Duration = Duration::from_secs(15);
const NEVER_SHOWN: Duration = Duration::from_mins(5);

type Depth = Result<QueueReading, QueueFault>;

#[derive(Default)]
pub(super) struct Depths {
    known: HashMap<String, Known>,
}

struct Known {
    depth: Depth,
    asked: Instant,
    /// The counters when it was asked, and until when it counts as busy.
    counters: Option<Counters>,
    busy_until: Instant,
    /// Since when it has been there.
    found: Instant,
    /// Whether it has a delay queue, if we had to ask.
    delays: Option<bool>,
    /// The delayed messages that were last seen, and until when they are taken to be there.
    delayed: Option<(u64, Instant)>,
}

impl Depths {
    /// A pattern that finds no queue is a key itself, with the reason.
    pub async fn read(
        &mut self,
        session: &mut Session,
        wanted: &WatchSet,
        latest: &Latest,
    ) -> Result<HashMap<String, Depth>> {
        let names = &wanted.queues.names;
        let matched = latest.listed().filter(|queue| is_matched(queue, wanted)).collect_vec();
        let may_ask = |name: &str| latest.described(name).is_none_or(|queue| !queue.may_expire());
        let shared = matched.iter().filter(|queue| !queue.exclusive).map(|queue| &queue.name);
        let all = names.iter().chain(shared).filter(|name| may_ask(name)).collect_vec();
        let due = self.due(&all, wanted, latest);
        let delaying = due.iter().filter(|it| names.contains(**it) && self.may_delay(it, latest));
        let delaying = delaying.map(|name| format!("{name}{DELAYED}"));
        let asked = due.iter().copied().cloned().chain(delaying).collect_vec();
        let fresh: HashMap<_, _> = session.depths(&asked).await?.into_iter().collect();

        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.known));
        let mut depths = HashMap::new();
        for name in names.iter().chain(matched.iter().map(|queue| &queue.name)) {
            let mut known = before.remove(name).filter(|_| may_ask(name));
            let stats = latest.stats(name);
            if let Some(depth) = fresh.get(name).cloned() {
                known = Some(Known::after(known, now, depth, stats.and_then(|it| it.counters)));
            }
            let delayed = known.as_mut().map_or(0, |known| known.delayed(name, &fresh, latest));
            let depth = known.as_ref().map(|known| known.depth.clone());
            self.known.extend(known.map(|known| (name.clone(), known)));
            let depth = match depth.or_else(|| Some(Ok(latest.described(name)?.depth()?))) {
                Some(Err(QueueFault::Missing { .. })) if !names.contains(name) => continue,
                Some(Ok(_)) if latest.is_stream(name) => Err(QueueFault::Stream(name.clone())),
                Some(Ok(QueueReading { ready: 0, consumers: 0, .. }))
                    if latest.described(name).is_some_and(Queue::is_down) =>
                {
                    Err(unavailable(name, "it has no leader"))
                }
                Some(depth) => depth,
                None => continue,
            };
            let alarm = latest.alarm.is_some();
            depths
                .insert(name.clone(), depth.map(|it| QueueReading { stats, alarm, delayed, ..it }));
        }
        for pattern in &wanted.queues.patterns {
            let (queue, vhost) = (pattern.clone(), session.vhost().into());
            let fault = match latest.listing(wanted) {
                Some(Err(cause)) => QueueFault::Unlisted { pattern: queue, cause },
                Some(Ok(())) if !depths.keys().any(|name| matches_pattern(pattern, name)) => {
                    QueueFault::Missing { queue, vhost }
                }
                _ => continue,
            };
            depths.insert(pattern.clone(), Err(fault));
        }
        Ok(depths)
    }

    /// Those whose turn it is; over the budget, those that are furthest past it.
    fn due<'a>(&self, all: &[&'a String], wanted: &WatchSet, latest: &Latest) -> Vec<&'a String> {
        let (now, affordable) = (Instant::now(), POLL * all.len().div_ceil(FEW) as u32);
        let overdue = |name: &str| {
            let Some(known) = self.known.get(name) else { return f64::INFINITY };
            let stirred = now < known.busy_until
                || known.counters != latest.stats(name).and_then(|stats| stats.counters);
            let patience = wanted.patience(name).min(affordable);
            let pause = if stirred { patience / BUSY_WEIGHT } else { patience };
            // Rounds are not quite even, so half a round early is in time.
            let waited = (now - known.asked + POLL / 2).div_duration_f64(pause.max(POLL));
            if pause <= POLL { waited.max(1.0) } else { waited }
        };
        let due = all.iter().map(|name| (overdue(name), *name)).filter(|(by, _)| *by >= 1.0);
        due.k_largest_by(BUDGET, |a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name).collect()
    }

    /// Asking for a queue that is not there puts an error in the broker's log. So that is done
    /// once, and only if the management API cannot tell.
    fn may_delay(&self, name: &str, latest: &Latest) -> bool {
        let Some(known) = self.known.get(name).filter(|known| known.depth.is_ok()) else {
            return false;
        };
        match latest.declared(name) {
            Some(_) => latest.declared(&format!("{name}{DELAYED}")).is_some(),
            None => known.delays.unwrap_or(!latest.lists() && known.found.elapsed() >= DECLARING),
        }
    }
}

impl Known {
    fn after(before: Option<Self>, now: Instant, depth: Depth, counters: Option<Counters>) -> Self {
        let changed =
            before.as_ref().is_some_and(|it| (&it.depth, it.counters) != (&depth, counters));
        let busy = changed || depth.as_ref().is_ok_and(|depth| depth.ready > 0);
        let until = if busy { Some(now + LATELY) } else { before.as_ref().map(|it| it.busy_until) };
        let busy_until = until.unwrap_or(now);
        let (found, delays, delayed) = (before.filter(|known| known.depth.is_ok()))
            .map_or((now, None, None), |known| (known.found, known.delays, known.delayed));
        Self { depth, asked: now, counters, busy_until, found, delays, delayed }
    }

    /// How many messages wait in the queue's delay queue.
    fn delayed(&mut self, name: &str, fresh: &HashMap<String, Depth>, latest: &Latest) -> u64 {
        let (name, now) = (format!("{name}{DELAYED}"), Instant::now());
        self.delays = fresh.get(&name).map(Result::is_ok).or(self.delays);
        let asked = fresh.get(&name).and_then(|depth| depth.clone().ok());
        let ready = asked.or_else(|| latest.described(&name)?.depth()).map_or(0, |it| it.ready);
        let held = latest.stats(&name).and_then(|stats| stats.unacked);
        if let count @ 1.. = ready.max(held.unwrap_or(0)) {
            self.delayed = Some((count, now + held.map_or(NEVER_SHOWN, |_| SHOWN_WITHIN)));
        }
        self.delayed.filter(|(_, until)| now < *until).map_or(0, |(count, _)| count)
    }
}

fn is_matched(queue: &Queue, wanted: &WatchSet) -> bool {
    let name = queue.name.as_str();
    let for_workers = !queue.exclusive && !name.ends_with(DELAYED) && !name.ends_with(DEAD);
    wanted.queues.contains(name)
        && !wanted.queues.names.contains(name)
        && !name.starts_with(OURS)
        && !queue.is_stream()
        && (for_workers || wanted.any_kind)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{File, Flags};

    /// The mean pause between two requests for the first queue, and requests a second in all.
    async fn pace(pools: usize, sla: &str, first_is_busy: bool) -> (f64, f64) {
        let pool = |n| format!("[pools.q{n}]\nsla = {sla:?}\ndocker.image = 'w'\n");
        let text = format!("broker.url = 'amqp://h'\n{}", (0..pools).map(pool).join(""));
        let file = File::new("queuepace.toml".as_ref(), text);
        let settings = Flags::default().load_with(Some(&file), |_| None).unwrap();
        let (wanted, mut depths) = (WatchSet::for_pools(&settings.pools), Depths::default());
        let (mut first, mut all) = (0.0, 0.0);
        for _ in 0..120 {
            let names = wanted.queues.names.iter().collect_vec();
            for name in depths.due(&names, &wanted, &Latest::default()) {
                let ready = u64::from(first_is_busy && name == "q0");
                let (before, depth) =
                    (depths.known.remove(name), QueueReading { ready, ..<_>::default() });
                depths
                    .known
                    .insert(name.clone(), Known::after(before, Instant::now(), Ok(depth), None));
                (first, all) = (first + f64::from(name == "q0"), all + 1.0);
            }
            tokio::time::advance(POLL).await;
        }
        (30.0 / first, all / 30.0)
    }

    #[tokio::test(start_paused = true)]
    async fn a_queue_is_asked_as_often_as_its_sla_needs_within_the_budget() {
        assert_eq!(pace(1, "10m", false).await, (0.25, 4.0));
        assert_eq!(pace(100, "5s", false).await, (0.25, 400.0));
        assert_eq!(pace(100, "30s", false).await.0, 0.75);
        assert_eq!(pace(100, "10m", false).await, (2.0, 50.0));
        assert_eq!(pace(100, "30s", true).await.0, 0.25);
        let (pause, requests) = pace(1000, "5s", false).await;
        assert!(pause <= 1.04 && requests == 1000.0, "{pause} {requests}");
    }
}
