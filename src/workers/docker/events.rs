//! The engine's one stream of events. It wakes pools, and tells a stop by hand from a crash.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bollard::{models::EventMessage, query_parameters::EventsOptions};
use chrono::{DateTime, Utc};
use futures_util::StreamExt;
use tokio::{sync::Notify, time::sleep};

use super::{api::Api, names::Selector};

const ACTIONS: [&str; 9] =
    ["create", "start", "kill", "stop", "die", "destroy", "rename", "pause", "unpause"];
/// SIGKILL is as good as a crash, and SIGHUP, SIGUSR1 and SIGUSR2 mostly ask for a reload.
const NO_STOP_SIGNALS: [&str; 4] = ["9", "1", "10", "12"];

#[derive(Default)]
pub struct Events {
    watchers: Mutex<HashMap<Selector, Weak<Notify>>>,
    traces: Mutex<HashMap<String, Trace>>,
}

/// When a container was last told to stop and when it last ended, by the engine's clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trace {
    pub signalled: Option<DateTime<Utc>>,
    pub died: Option<DateTime<Utc>>,
}

impl Events {
    pub fn follow(api: Api) -> Arc<Self> {
        let events = Arc::new(Self::default());
        let weak = Arc::downgrade(&events);
        tokio::spawn(async move {
            while weak.strong_count() > 0 {
                let filters = [("type", &["container"][..]), ("event", &ACTIONS)]
                    .map(|(key, values)| (key.into(), values.iter().map(|&v| v.into()).collect()));
                // `since` replays what the engine remembers from before this connection.
                let (since, filters) = (Some("1".into()), Some(filters.into()));
                let options = EventsOptions { since, filters, until: None };
                let mut stream = pin!(api.client.events(Some(options)));
                while let Some(Ok(event)) = stream.next().await
                    && let Some(events) = weak.upgrade()
                {
                    events.record(event);
                }
                sleep(Duration::from_secs(1)).await;
            }
        });
        events
    }

    /// The result is notified of each event of these containers.
    pub fn watch(&self, selector: &Selector) -> Arc<Notify> {
        let mut watchers = self.watchers.lock().unwrap();
        watchers.retain(|_, watcher| watcher.strong_count() > 0);
        let notify = Arc::default();
        watchers.insert(selector.clone(), Arc::downgrade(&notify));
        notify
    }

    pub fn trace(&self, id: &str) -> Trace {
        self.traces.lock().unwrap().get(id).copied().unwrap_or_default()
    }

    fn record(&self, event: EventMessage) -> Option<()> {
        let actor = event.actor?;
        let (id, labels) = (actor.id?, actor.attributes?);
        Selector::matching(&labels).next()?;
        let at = event.time_nano.map(DateTime::from_timestamp_nanos);
        let asks_to_stop = |signal: &String| !NO_STOP_SIGNALS.contains(&signal.as_str());
        let mut traces = self.traces.lock().unwrap();
        match event.action?.as_str() {
            "kill" if !labels.get("signal").is_some_and(asks_to_stop) => {}
            "kill" | "stop" => traces.entry(id).or_default().signalled = at,
            "die" => traces.entry(id).or_default().died = at,
            "destroy" => drop(traces.remove(&id)),
            _ => {}
        }
        let watchers = self.watchers.lock().unwrap();
        (Selector::matching(&labels).filter_map(|selector| watchers.get(&selector)?.upgrade()))
            .for_each(|watcher| watcher.notify_one());
        Some(())
    }
}
