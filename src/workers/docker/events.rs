//! The engine's one stream of events. It wakes pools, and tells a stop by hand from a crash.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use anyhow::Result;
use bollard::{
    models::{EventMessage, EventMessageTypeEnum as Kind},
    query_parameters::EventsOptions,
};
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{StreamExt, TryStreamExt};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    Docker,
    api::{Api, call},
    names::Selector,
};

const ACTIONS: [&str; 10] =
    ["create", "start", "kill", "stop", "die", "destroy", "rename", "pause", "unpause", "prune"];
const IMAGE_ACTIONS: [&str; 6] = ["pull", "load", "import", "tag", "untag", "delete"];
/// A stream that hangs looks like one with nothing to tell, so a silent one is opened anew.
const SILENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// How long a reading of the engine's clock is carried forward on our monotonic one.
const CLOCK_AGE: Duration = Duration::from_mins(1);
const SIGKILL: u8 = 9;
/// The events of one command come within this time.
const ONE_COMMAND: TimeDelta = TimeDelta::seconds(10);

/// By the engine's clock.
pub type Time = DateTime<Utc>;

#[derive(Default)]
pub struct Events(Mutex<Known>);

#[derive(Default)]
struct Known {
    watchers: HashMap<Selector, Watcher>,
    traces: HashMap<String, Trace>,
    /// The time of the last event.
    latest: Option<Time>,
}

#[derive(Default)]
struct Watcher {
    wake: Weak<Notify>,
    stirred: Option<Instant>,
    last_removal: Option<Time>,
    swept: Option<Instant>,
}

/// When each of these happened to a container since its last start. Runs are told apart by the
/// order of the events, as the clock may jump.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub signals: HashMap<u8, Time>,
    /// A `stop` came to its end.
    pub stopped: Option<Time>,
    pub died: Option<Time>,
}

impl Docker {
    /// The time on the engine's clock, which ours may differ from.
    pub(super) async fn now(&self) -> Result<Time> {
        let read = async || {
            let info = call(self.api.client().info()).await.ok();
            let time = info.and_then(|info| info.system_time?.parse().ok());
            // A proxy in front of the socket may refuse that call.
            Ok((time.unwrap_or_else(Utc::now), Instant::now()))
        };
        let (time, at) = self.clock.get(None, CLOCK_AGE, read).await?;
        Ok(time + at.elapsed())
    }

    /// Returns when all that has happened so far is known.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let options = options(None, Some(self.now().await?));
        let past: Vec<_> = call(self.api.client().events(Some(options)).try_collect()).await?;
        let mut known = self.events.0.lock().unwrap();
        let latest = known.latest.and_then(|latest| latest.timestamp_nanos_opt());
        for event in past.into_iter().filter(|event| event.time_nano > latest) {
            known.record(&self.api, event);
        }
        Ok(())
    }
}

impl Events {
    pub fn follow(api: Api) -> Arc<Self> {
        let events = Arc::new(Self::default());
        let weak = Arc::downgrade(&events);
        tokio::spawn(async move {
            while let Some(latest) = weak.upgrade().map(|events| events.0.lock().unwrap().latest) {
                let mut stream = pin!(api.client().events(Some(options(latest, None))));
                while let Ok(next) = timeout(SILENCE, stream.next()).await {
                    let (Some(Ok(event)), Some(events)) = (next, weak.upgrade()) else {
                        // An engine that is started again has forgotten its events.
                        api.images_changed.record();
                        sleep(RETRY).await;
                        api.reconnect().await;
                        break;
                    };
                    events.0.lock().unwrap().record(&api, event);
                }
            }
        });
        events
    }

    /// The result is notified of each event of these containers.
    pub fn watch(&self, selector: &Selector) -> Arc<Notify> {
        let (wake, watchers) = (Arc::default(), &mut self.0.lock().unwrap().watchers);
        watchers.retain(|_, watcher| watcher.wake.strong_count() > 0);
        let watcher = Watcher { wake: Arc::downgrade(&wake), ..Watcher::default() };
        watchers.insert(selector.clone(), watcher);
        wake
    }

    /// When the last event of these containers came.
    pub fn stirred(&self, selector: &Selector) -> Option<Instant> {
        self.0.lock().unwrap().watchers.get(selector)?.stirred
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

/// The engine first replays the events that it remembers from `after` on.
fn options(after: Option<Time>, until: Option<Time>) -> EventsOptions {
    let actions = [&ACTIONS[..], &IMAGE_ACTIONS].concat();
    let filters = [("type", &["container", "image"][..]), ("event", &actions)]
        .map(|(key, values)| (key.into(), values.iter().map(|&v| v.into()).collect()));
    let text = |time: Time| time.format("%s%.9f").to_string();
    let since = after.map_or("1".into(), |after| text(after + TimeDelta::nanoseconds(1)));
    EventsOptions { since: Some(since), filters: Some(filters.into()), until: until.map(text) }
}

impl Known {
    fn record(&mut self, api: &Api, event: EventMessage) -> Option<()> {
        let (action, at) = (event.action?, DateTime::from_timestamp_nanos(event.time_nano?));
        self.latest = Some(at);
        if event.typ == Some(Kind::IMAGE) {
            api.images_changed.record();
            return Some(());
        }
        let just_now = |time: Option<Time>| time.is_some_and(|time| at - time < ONE_COMMAND);
        if action == "prune" {
            for watcher in self.watchers.values_mut().filter(|it| just_now(it.last_removal)) {
                watcher.swept = Some(Instant::now());
                watcher.wake(api);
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
            "start" => trace = Trace::default(),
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
            watcher.wake(api);
        }
        if action != "destroy" && !selectors.is_empty() {
            self.traces.insert(id, trace);
        }
        Some(())
    }
}

impl Watcher {
    fn wake(&mut self, api: &Api) {
        api.containers_changed.record();
        self.stirred = Some(Instant::now());
        if let Some(wake) = self.wake.upgrade() {
            wake.notify_one();
        }
    }
}
