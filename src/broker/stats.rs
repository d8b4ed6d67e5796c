//! Keeps the latest word of both HTTP APIs, and takes the better of them for each queue. They are
//! polled apart from the depth and from each other, so a slow one delays nothing.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Queues, WatchSet,
    management::{Management, Queue},
    nodes::Nodes,
    prometheus::Prometheus,
};
use crate::{
    config,
    model::{Counters, QueueStats},
};

const PROMETHEUS_POLL: Duration = Duration::from_millis(500);
const MANAGEMENT_POLL: Duration = Duration::from_secs(1);
/// For an API that does not answer, and for the management API when its counters are not needed.
const SLOW_POLL: Duration = Duration::from_secs(5);
/// Each time this many queues are in an answer, the pause before the next grows by its usual length.
const MANY: usize = 250;
/// An answer that is older than its API's next one should be by this much says nothing of now.
const OVERDUE: Duration = Duration::from_secs(3);

/// A queue's delivery counters, by the management API's names.
#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Deliveries {
    pub deliver: Option<u64>,
    pub deliver_no_ack: Option<u64>,
    pub get: Option<u64>,
    pub get_no_ack: Option<u64>,
    pub get_empty: Option<u64>,
    pub redeliver: Option<u64>,
    pub ack: Option<u64>,
}

impl Deliveries {
    /// Whether most messages went to consumers that do not ack.
    pub fn auto_ack(self) -> bool {
        self.deliver_no_ack.unwrap_or(0) > self.deliver.unwrap_or(0)
    }

    pub fn polls(self) -> Option<u64> {
        [self.get, self.get_no_ack, self.get_empty]
            .into_iter()
            .flatten()
            .reduce(u64::saturating_add)
    }

    /// The counters appear together at the first delivery.
    pub fn counters(self, live: bool) -> Option<Counters> {
        let sum =
            |counts: [Option<u64>; 2]| counts.into_iter().flatten().fold(0, u64::saturating_add);
        let unacknowledged = sum([self.deliver_no_ack, self.get_no_ack]);
        let delivered = sum([self.deliver, self.get]).saturating_add(unacknowledged);
        Some(Counters {
            delivered: delivered.saturating_sub(self.redeliver.unwrap_or(0)),
            finished: self.ack?.saturating_add(unacknowledged),
            redelivered: self.redeliver.unwrap_or(0),
            live,
        })
    }
}

struct Answer<T> {
    about: Queues,
    queues: Result<HashMap<String, T>>,
    good_until: Instant,
}

impl<T> Answer<T> {
    fn new(about: Queues, queues: Result<HashMap<String, T>>, next: Duration) -> Option<Arc<Self>> {
        Some(Arc::new(Self { about, queues, good_until: Instant::now() + next + OVERDUE }))
    }

    fn get(&self, queue: &str) -> Option<&T> {
        self.queues.as_ref().ok().filter(|_| Instant::now() < self.good_until)?.get(queue)
    }
}

#[derive(Clone, Default)]
pub(super) struct Latest {
    management: Option<Arc<Answer<Queue>>>,
    /// The management API's last answer that was no failure.
    last_good: Option<Arc<Answer<Queue>>>,
    prometheus: Option<Arc<Answer<QueueStats>>>,
    pub alarm: Option<String>,
}

impl Latest {
    fn describe(&mut self, answer: Option<Arc<Answer<Queue>>>) {
        let good = answer.clone().filter(|answer| answer.queues.is_ok());
        self.last_good = good.or(self.last_good.take());
        self.management = answer;
    }

    /// How a queue was declared stays true while the API is away, unlike its statistics.
    pub fn declared(&self, queue: &str) -> Option<&Queue> {
        self.last_good.as_ref()?.queues.as_ref().ok()?.get(queue)
    }

    pub fn listed(&self) -> impl Iterator<Item = &Queue> {
        self.last_good.iter().flat_map(|answer| answer.queues.iter().flat_map(HashMap::values))
    }

    pub fn lists(&self) -> bool {
        self.last_good.is_some()
    }

    /// Whether the queues that match the patterns are known, or why not. `None` until it has asked.
    pub fn listing(&self, wanted: &WatchSet) -> Option<Result<(), String>> {
        let covers = |answer: &&Arc<Answer<Queue>>| answer.about.patterns == wanted.queues.patterns;
        let answer = self.last_good.iter().chain(&self.management).find(covers)?;
        Some(answer.queues.as_ref().map(drop).map_err(ToString::to_string))
    }

    /// Why the queues that match patterns are those of some time ago, if they are.
    pub fn outdated(&self) -> Option<String> {
        self.last_good.as_ref().filter(|answer| !answer.about.patterns.is_empty())?;
        Some(self.management.as_ref()?.queues.as_ref().err()?.to_string())
    }

    pub fn asked_about(&self, queues: &Queues) -> bool {
        self.management.as_ref().is_some_and(|answer| answer.about == *queues)
    }

    pub fn is_stream(&self, queue: &str) -> bool {
        self.declared(queue).is_some_and(Queue::is_stream)
    }

    pub fn described(&self, queue: &str) -> Option<&Queue> {
        self.management.as_ref()?.get(queue)
    }

    fn scraped(&self, queue: &str) -> Option<QueueStats> {
        self.prometheus.as_ref()?.get(queue).copied()
    }

    pub fn stats(&self, queue: &str) -> Option<QueueStats> {
        let stats = match (self.scraped(queue), self.described(queue).map(Queue::stats)) {
            (Some(live), Some(late)) => QueueStats {
                counters: live.counters.or(late.counters),
                unacked: live.unacked.or(late.unacked),
                // The consumers themselves tell best, once they are listed.
                auto_ack: late.auto_ack || live.auto_ack && late.prefetch.is_none(),
                polls: live.polls.or(late.polls),
                epoch: if live.counters.is_some() { live.epoch } else { late.epoch },
                ..late
            },
            (live, late) => live.or(late)?,
        };
        let auto_delete = self.declared(queue).is_some_and(|queue| queue.stats().auto_delete);
        Some(QueueStats { auto_delete, ..stats })
    }

    /// Why neither API answers, if neither does.
    pub fn silence(&self) -> Option<String> {
        self.prometheus.as_ref()?.queues.as_ref().err()?;
        Some(self.management.as_ref()?.queues.as_ref().err()?.to_string())
    }
}

pub(super) struct Sources {
    pub management: Management,
    prometheus: Prometheus,
}

impl Sources {
    pub fn new(settings: &config::BrokerSettings) -> Result<Self> {
        let nodes = Nodes::default();
        let management = Management::new(settings, nodes.clone());
        Ok(Self { management, prometheus: Prometheus::new(settings, nodes) })
    }

    /// Asks both APIs, and says what each that does not answer would add.
    pub async fn once(&self, queues: &Queues) -> (Latest, Vec<String>) {
        let (described, scraped, alarm) = tokio::join!(
            self.management.queues(queues),
            self.prometheus.queues(queues, true),
            self.management.alarm(),
        );
        let gains = [
            (
                described.as_ref().err(),
                "shows which workers are idle, each queue's kind, and which queues match a pattern",
            ),
            (scraped.as_ref().err(), "has live counters, where the management API's are 5 s late"),
        ];
        let notes = gains.map(|(error, gain)| Some(format!("{}. It {gain}", error?)));
        let narrow = self.management.sees_all().await.is_ok_and(|sees| !sees).then(|| {
            "the user lacks the `monitoring` tag, which shows whether workers that log in as \
             another user are idle"
                .into()
        });
        let prometheus = Answer::new(queues.clone(), scraped, SLOW_POLL);
        let mut latest = Latest { prometheus, alarm: alarm.ok().flatten(), ..Latest::default() };
        latest.describe(Answer::new(queues.clone(), described, SLOW_POLL));
        (latest, notes.into_iter().chain([narrow]).flatten().collect())
    }

    pub async fn follow(&self, queues: watch::Receiver<WatchSet>, latest: watch::Sender<Latest>) {
        let management = every(queues.clone(), |names| async {
            let answer = self.management.queues(&names).await;
            let is_live =
                |name: &String| latest.borrow().scraped(name).is_some_and(|s| s.counters.is_some());
            let is_known = |(name, queue): (&String, &Queue)| is_live(name) && !queue.may_expire();
            let next = match &answer {
                Ok(all) if all.len() < names.names.len() || !all.iter().all(is_known) => {
                    pause(MANAGEMENT_POLL, all.len())
                }
                _ => SLOW_POLL,
            };
            latest.send_modify(|latest| latest.describe(Answer::new(names, answer, next)));
            next
        });
        let alarms = every(queues.clone(), |_| async {
            let alarm = self.management.alarm().await.ok().flatten();
            latest.send_modify(|latest| latest.alarm = alarm);
            SLOW_POLL
        });
        let prometheus = every(queues, |names| async {
            let alone = latest.borrow().management.as_ref().is_some_and(|a| a.queues.is_err());
            let answer = self.prometheus.queues(&names, alone).await;
            let next = answer.as_ref().map_or(SLOW_POLL, |all| pause(PROMETHEUS_POLL, all.len()));
            latest.send_modify(|latest| latest.prometheus = Answer::new(names, answer, next));
            next
        });
        tokio::join!(management, alarms, prometheus);
    }
}

fn pause(usual: Duration, queues: usize) -> Duration {
    (usual * (1 + queues / MANY) as u32).min(SLOW_POLL)
}

/// Calls `ask` again after the pause that it returns, or at once when the queues change.
async fn every<F: Future<Output = Duration>>(
    mut queues: watch::Receiver<WatchSet>,
    ask: impl Fn(Queues) -> F,
) {
    loop {
        let names = queues.borrow_and_update().queues.clone();
        if let Ok(Err(_closed)) = timeout(ask(names).await, queues.changed()).await {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn how_a_queue_was_declared_outlasts_a_failed_request_and_its_statistics_do_not() {
        let described = r#"{"orders": {"name": "orders", "type": "stream", "auto_delete": true,
                                       "messages_unacknowledged": 3}}"#;
        let answer = |queues| Answer::new(Queues::default(), queues, SLOW_POLL);
        let scraped = HashMap::from([("orders".into(), QueueStats::default())]);
        let prometheus = Answer::new(Queues::default(), Ok(scraped), SLOW_POLL);
        let mut latest = Latest { prometheus, ..Latest::default() };

        latest.describe(answer(Ok(serde_json::from_str(described).unwrap())));
        latest.describe(answer(Err(anyhow::anyhow!("timed out"))));

        assert!(latest.is_stream("orders"));
        assert_eq!(
            latest.stats("orders"),
            Some(QueueStats { auto_delete: true, ..QueueStats::default() })
        );
    }
}
