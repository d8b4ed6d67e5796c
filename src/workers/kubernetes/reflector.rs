//! A local cache of one kind of object, which a watch keeps up to date.
//!
//! Unlike the reflector of kube-rs, it stores only a summary of each object, and a read fails while
//! the API server cannot be listed or watched.

use std::{
    collections::BTreeMap, convert::Infallible, fmt::Debug, pin::pin, sync::OnceLock,
    time::Duration,
};

use anyhow::{Result, bail};
use futures_util::{Stream, StreamExt};
use kube::{
    Api, Resource, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::api::{REQUEST_TIMED_OUT, REQUEST_TIMEOUT, explain};
use crate::supervisor::Supervisor;

/// The delay before the next attempt, after a listing or the start of a watch has failed.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// The delay after a watch that broke off or expired.
const RELIST_DELAY: Duration = Duration::from_millis(500);
/// The delay for a kind that the cluster does not have, such as KEDA's ScaledObject.
const UNKNOWN_KIND_DELAY: Duration = Duration::from_secs(10);
/// After a watch was rejected, the next one must last this long before the error is cleared.
/// Otherwise reads would alternate between success and failure if only listing is permitted.
const WATCH_PROBATION: Duration = Duration::from_secs(2);
/// The longest wait for a write to appear in the cache.
const WRITE_VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);
/// Each watch request ends after this time, so that a silently broken connection is noticed.
const WATCH_TIMEOUT_SECONDS: u32 = 60;
/// A page of a listing is held in memory as a whole, and pods are large objects.
const PAGE_SIZE: u32 = 50;

/// The part of an API object that a [`Reflector`] stores.
pub trait ObjectSummary: Clone + PartialEq + Send + Sync + 'static {
    type Object: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static;

    /// Returns `None` for an object that should not be stored.
    fn from_object(object: &Self::Object) -> Option<Self>;
}

pub type ByName<T> = BTreeMap<String, T>;

/// The watch starts on the first read, so a kind that no pool needs is never requested.
pub struct Reflector<T: ObjectSummary> {
    updater: CacheUpdater<T>,
    task: OnceLock<AbortOnDropHandle<()>>,
}

#[derive(PartialEq)]
enum CacheState<T> {
    AwaitingFirstListing,
    Ready(ByName<T>),
    Failed(String),
}

impl<T: ObjectSummary> Reflector<T> {
    /// `on_change` is notified whenever a summary changes.
    pub fn new(api: Api<T::Object>, on_change: &watch::Sender<()>) -> Self {
        let updater = CacheUpdater {
            api,
            config: watcher::Config::default().timeout(WATCH_TIMEOUT_SECONDS).page_size(PAGE_SIZE),
            state: watch::Sender::new(CacheState::AwaitingFirstListing),
            on_change: on_change.clone(),
        };
        Self { updater, task: OnceLock::new() }
    }

    /// Restricts the cache to the object with this name.
    pub fn only(mut self, name: &str) -> Self {
        self.updater.config.field_selector = Some(format!("metadata.name={name}"));
        self
    }

    /// Calls `read` with the cached objects, once the first listing has ended.
    pub async fn read<R>(&self, read: impl FnOnce(&ByName<T>) -> R) -> Result<R> {
        self.task.get_or_init(|| {
            let updater = self.updater.clone();
            AbortOnDropHandle::new(tokio::spawn(async move {
                Supervisor::new("a watch of Kubernetes").run(|| updater.clone().run()).await;
            }))
        });
        let mut receiver = self.updater.state.subscribe();
        loop {
            match &*receiver.borrow_and_update() {
                CacheState::AwaitingFirstListing => {}
                CacheState::Ready(objects) => return Ok(read(objects)),
                CacheState::Failed(error) => bail!("{error}"),
            }
            receiver.changed().await?;
        }
    }

    /// Waits briefly for a write by queuepace to appear in the cache, so that the next observation
    /// does not predate the write.
    pub async fn wait_for_write(&self, is_visible: impl Fn(&ByName<T>) -> bool) {
        let mut receiver = self.updater.state.subscribe();
        let visible = receiver
            .wait_for(|state| matches!(state, CacheState::Ready(objects) if is_visible(objects)));
        timeout(WRITE_VISIBILITY_TIMEOUT, visible).await.ok();
    }
}

/// The background task of a [`Reflector`].
#[derive(Clone)]
struct CacheUpdater<T: ObjectSummary> {
    api: Api<T::Object>,
    config: watcher::Config,
    state: watch::Sender<CacheState<T>>,
    on_change: watch::Sender<()>,
}

/// Why one round of listing and watching ended.
enum WatchFailure {
    UnknownKind,
    ListTimedOut,
    ListFailed(kube::Error),
    WatchRejected(kube::Error),
    /// Watches routinely break off or expire. The next listing reveals any lasting problem.
    Interrupted,
}

impl<T: ObjectSummary> CacheUpdater<T> {
    async fn run(self) {
        let mut watch_was_rejected = false;
        loop {
            let Err(failure) = self.list_and_watch(watch_was_rejected).await;
            watch_was_rejected = matches!(failure, WatchFailure::WatchRejected(_));
            match failure {
                WatchFailure::UnknownKind => {
                    self.publish(CacheState::Ready(ByName::new()));
                    sleep(UNKNOWN_KIND_DELAY).await;
                }
                WatchFailure::ListFailed(error) | WatchFailure::WatchRejected(error) => {
                    self.publish(CacheState::Failed(explain(error).to_string()));
                    sleep(RETRY_DELAY).await;
                }
                WatchFailure::ListTimedOut => {
                    self.publish(CacheState::Failed(REQUEST_TIMED_OUT.into()));
                }
                WatchFailure::Interrupted => sleep(RELIST_DELAY).await,
            }
        }
    }

    async fn list_and_watch(&self, watch_was_rejected: bool) -> Result<Infallible, WatchFailure> {
        let mut events = pin!(watcher(self.api.clone(), self.config.clone()));
        let mut objects = ByName::new();
        loop {
            let event = timeout(REQUEST_TIMEOUT, next_event(&mut events)).await;
            match event.map_err(|_elapsed| WatchFailure::ListTimedOut)?? {
                Event::InitDone => break,
                event => apply_event(&mut objects, &event),
            };
        }

        if watch_was_rejected {
            let probation_ends = Instant::now() + WATCH_PROBATION;
            while let Ok(event) = timeout_at(probation_ends, next_event(&mut events)).await {
                apply_event(&mut objects, &event?);
            }
        }
        self.publish(CacheState::Ready(objects));

        loop {
            let event = next_event(&mut events).await?;
            if matches!(event, Event::Init) {
                // The watcher has started a new listing, which must replace the cache as a whole.
                return Err(WatchFailure::Interrupted);
            }
            let changed = self.state.send_if_modified(|state| match state {
                CacheState::Ready(objects) => apply_event(objects, &event),
                CacheState::AwaitingFirstListing | CacheState::Failed(_) => false,
            });
            if changed {
                self.on_change.send_replace(());
            }
        }
    }

    fn publish(&self, state: CacheState<T>) {
        if *self.state.borrow() != state {
            self.state.send_replace(state);
            self.on_change.send_replace(());
        }
    }
}

async fn next_event<K>(
    events: &mut (impl Stream<Item = watcher::Result<Event<K>>> + Unpin),
) -> Result<Event<K>, WatchFailure> {
    let Some(event) = events.next().await else { return Err(WatchFailure::Interrupted) };
    event.map_err(|error| match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
            if status.code == StatusCode::NOT_FOUND =>
        {
            WatchFailure::UnknownKind
        }
        watcher::Error::InitialListFailed(error) => WatchFailure::ListFailed(error),
        watcher::Error::WatchStartFailed(error) => WatchFailure::WatchRejected(error),
        _ => WatchFailure::Interrupted,
    })
}

/// Returns whether the event changed `objects`.
fn apply_event<T: ObjectSummary>(objects: &mut ByName<T>, event: &Event<T::Object>) -> bool {
    match event {
        Event::InitApply(object) | Event::Apply(object) => match T::from_object(object) {
            Some(summary) => objects.insert(object.name_any(), summary.clone()) != Some(summary),
            None => objects.remove(&object.name_any()).is_some(),
        },
        Event::Delete(object) => objects.remove(&object.name_any()).is_some(),
        Event::Init | Event::InitDone => false,
    }
}
