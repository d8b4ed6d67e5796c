//! The engine's one stream of events. It wakes pools, and tells a stop by hand from a crash.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use bollard::{models::EventMessage, query_parameters::EventsOptions};
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::StreamExt;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{api::Api, names::Selector};

const ACTIONS: [&str; 10] =
    ["create", "start", "kill", "stop", "die", "destroy", "rename", "pause", "unpause", "prune"];
const SIGKILL: u8 = 9;
/// The events of one command come within this time.
const ONE_COMMAND: TimeDelta = TimeDelta::seconds(10);

/// By the engine's clock.
type Time = DateTime<Utc>;

#[derive(Default)]
pub struct Events(Mutex<Known>);

#[derive(Default)]
struct Known {
    watchers: HashMap<Selector, Watcher>,
    traces: HashMap<String, Trace>,
}

struct Watcher {
    wake: Weak<Notify>,
    last_removal: Option<Time>,
    swept: Option<Instant>,
}

/// When each of these last happened to a container.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub signals: HashMap<u8, Time>,
    /// A `stop` came to its end.
    pub stopped: Option<Time>,
    pub died: Option<Time>,
}

impl Events {
    pub fn follow(api: Api) -> Arc<Self> {
        let events = Arc::new(Self::default());
        let weak = Arc::downgrade(&events);
        tokio::spawn(async move {
            while weak.strong_count() > 0 {
                let mut stream = pin!(api.client.events(Some(options(None))));
                while let Some(Ok(event)) = stream.next().await
                    && let Some(events) = weak.upgrade()
                {
                    events.0.lock().unwrap().record(event);
                }
                sleep(Duration::from_secs(1)).await;
            }
        });
        events
    }

    /// Returns when all that has happened so far is known.
    pub async fn catch_up(&self, api: &Api) {
        let until = Some(Utc::now().format("%s%.9f").to_string());
        let past = api.client.events(Some(options(until))).for_each(async |event| {
            event.ok().and_then(|event| self.0.lock().unwrap().record(event));
        });
        // An engine whose clock is behind ours would wait for that moment.
        timeout(Duration::from_secs(2), past).await.ok();
    }

    /// The result is notified of each event of these containers.
    pub fn watch(&self, selector: &Selector) -> Arc<Notify> {
        let (wake, watchers) = (Arc::default(), &mut self.0.lock().unwrap().watchers);
        watchers.retain(|_, watcher| watcher.wake.strong_count() > 0);
        let watcher = Watcher { wake: Arc::downgrade(&wake), last_removal: None, swept: None };
        watchers.insert(selector.clone(), watcher);
        wake
    }

    pub fn trace(&self, id: &str) -> Trace {
        self.0.lock().unwrap().traces.get(id).cloned().unwrap_or_default()
    }

    /// Whether one of these containers has just been taken by a prune or by `docker rm -f`, rather
    /// than by Compose.
    pub fn swept(&self, selector: &Selector) -> bool {
        let swept = self.0.lock().unwrap().watchers.get(selector).and_then(|watcher| watcher.swept);
        swept.is_some_and(|at| at.elapsed().as_secs_f64() < ONE_COMMAND.as_seconds_f64())
    }
}

fn options(until: Option<String>) -> EventsOptions {
    let filters = [("type", &["container"][..]), ("event", &ACTIONS)]
        .map(|(key, values)| (key.into(), values.iter().map(|&v| v.into()).collect()));
    // `since` replays what the engine remembers from before this connection.
    EventsOptions { since: Some("1".into()), filters: Some(filters.into()), until }
}

impl Known {
    fn record(&mut self, event: EventMessage) -> Option<()> {
        let (action, at) = (event.action?, DateTime::from_timestamp_nanos(event.time_nano?));
        let just_now = |time: Option<Time>| time.is_some_and(|time| at - time < ONE_COMMAND);
        if action == "prune" {
            for watcher in self.watchers.values_mut().filter(|it| just_now(it.last_removal)) {
                watcher.swept = Some(Instant::now());
                watcher.wake();
            }
            return Some(());
        }
        let actor = event.actor?;
        let (id, labels) = (actor.id?, actor.attributes?);
        let selectors: Vec<_> = Selector::matching(&labels).collect();
        let mut trace = self.traces.remove(&id).unwrap_or_default();
        match action.as_str() {
            "kill" => {
                trace.signals.extend(labels.get("signal").and_then(|n| Some((n.parse().ok()?, at))))
            }
            "stop" => trace.stopped = Some(at),
            "die" => trace.died = Some(at),
            _ => {}
        }
        for selector in &selectors {
            let Some(watcher) = self.watchers.get_mut(selector) else { continue };
            if action == "destroy" {
                let killed = just_now(trace.signals.get(&SIGKILL).copied());
                watcher.last_removal = Some(at);
                watcher.swept = (killed && !just_now(trace.stopped)).then(Instant::now);
            }
            watcher.wake();
        }
        if action != "destroy" && !selectors.is_empty() {
            self.traces.insert(id, trace);
        }
        Some(())
    }
}

impl Watcher {
    fn wake(&self) {
        if let Some(wake) = self.wake.upgrade() {
            wake.notify_one();
        }
    }
}
