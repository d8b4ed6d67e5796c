//! Which queues to ask for their depth in each round, and what is known of the rest.
//!
//! A passive declare is fresh, but it costs a round trip and it counts as a use of the queue.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use tokio::time::Instant;

use super::{
    QueueFault, Wanted,
    amqp::Session,
    management::Queue,
    stats::Latest,
    wanted::{DEAD, DELAYED, OURS, matches},
};
use crate::model::Reading;

/// The most queues that are asked in one round because they match a pattern.
const TURNS: usize = 32;
/// A queue with messages is asked this many times as often as an empty one.
const BUSY_WEIGHT: u32 = 8;
/// Dramatiq has declared its delay queue by this long after the main one.
const DECLARING: Duration = Duration::from_secs(2);
/// Delayed messages that a worker has taken show as unacked within this time. Where nothing shows
/// them, a worker is kept for that time, and if they come back it is started again.
const SHOWN_WITHIN: Duration = Duration::from_secs(15);
const NEVER_SHOWN: Duration = Duration::from_mins(5);

type Depth = Result<Reading, QueueFault>;

#[derive(Default)]
pub(super) struct Depths {
    known: HashMap<String, Known>,
}

struct Known {
    depth: Depth,
    asked: Instant,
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
        wanted: &Wanted,
        latest: &Latest,
    ) -> Result<HashMap<String, Depth>> {
        let names = &wanted.queues.names;
        let matched = latest.listed().filter(|queue| is_matched(queue, wanted)).collect_vec();
        let may_ask = |name: &str| latest.described(name).is_none_or(|queue| !queue.may_expire());
        let turns = (matched.iter().filter(|queue| !queue.exclusive && may_ask(&queue.name)))
            .k_largest_by_key(TURNS, |queue| self.claim(queue))
            .map(|queue| &queue.name);
        let asked = names.iter().filter(|name| may_ask(name)).chain(turns).cloned();
        let delaying = names.iter().filter(|name| self.may_delay(name, latest));
        let asked = asked.chain(delaying.map(|name| format!("{name}{DELAYED}"))).collect_vec();
        let fresh: HashMap<_, _> = session.depths(&asked).await?.into_iter().collect();

        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.known));
        let mut depths = HashMap::new();
        for name in names.iter().chain(matched.iter().map(|queue| &queue.name)) {
            let mut known = before.remove(name).filter(|_| may_ask(name));
            if let Some(depth) = fresh.get(name).cloned() {
                known = Some(match known.filter(|known| known.depth.is_ok()) {
                    Some(known) => Known { depth, asked: now, ..known },
                    None => Known { depth, asked: now, found: now, delays: None, delayed: None },
                });
            }
            let delayed = known.as_mut().map_or(0, |known| known.delayed(name, &fresh, latest));
            let depth = known.as_ref().map(|known| known.depth.clone());
            self.known.extend(known.map(|known| (name.clone(), known)));
            let depth = match depth.or_else(|| Some(Ok(latest.described(name)?.depth()?))) {
                Some(Err(QueueFault::Missing { .. })) if !names.contains(name) => continue,
                Some(Ok(_)) if latest.is_stream(name) => Err(QueueFault::Stream(name.clone())),
                Some(depth) => depth,
                None => continue,
            };
            let (stats, alarm) = (latest.stats(name), latest.alarm.is_some());
            depths.insert(name.clone(), depth.map(|it| Reading { stats, alarm, delayed, ..it }));
        }
        for pattern in &wanted.queues.patterns {
            let (queue, vhost) = (pattern.clone(), session.vhost().into());
            let fault = match latest.listing(wanted) {
                Some(Err(cause)) => QueueFault::Unlisted { pattern: queue, cause },
                Some(Ok(())) if !depths.keys().any(|name| matches(pattern, name)) => {
                    QueueFault::Missing { queue, vhost }
                }
                _ => continue,
            };
            depths.insert(pattern.clone(), Err(fault));
        }
        Ok(depths)
    }

    /// How much a matched queue deserves the next turn.
    fn claim(&self, queue: &Queue) -> (Duration, bool) {
        let has_messages = |depth: &Reading| depth.ready > 0;
        let listed_busy = queue.depth().is_none_or(|depth| has_messages(&depth));
        let Some(known) = self.known.get(&queue.name) else { return (Duration::MAX, listed_busy) };
        let busy = listed_busy || known.depth.as_ref().is_ok_and(has_messages);
        (known.asked.elapsed() * if busy { BUSY_WEIGHT } else { 1 }, busy)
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

fn is_matched(queue: &Queue, wanted: &Wanted) -> bool {
    let name = queue.name.as_str();
    let for_workers = !queue.exclusive && !name.ends_with(DELAYED) && !name.ends_with(DEAD);
    wanted.queues.contains(name)
        && !wanted.queues.names.contains(name)
        && !name.starts_with(OURS)
        && !queue.is_stream()
        && (for_workers || wanted.any_kind)
}
