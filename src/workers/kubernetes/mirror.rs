//! A copy of one kind of object, cut down to what is needed, and kept up to date by a watch.

use std::{collections::BTreeMap, pin::pin, sync::OnceLock, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::TryStreamExt;
use kube::{
    ResourceExt,
    api::DynamicObject,
    runtime::watcher::{self, Error, Event, watcher},
};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::api::{Api, DEADLINE, TOO_SLOW, explain};

const RETRY: Duration = Duration::from_secs(2);
/// How often a kind is looked for that the cluster does not have, such as KEDA's.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// A watch that has died in silence is noticed after this many seconds.
const WATCH_SECONDS: u32 = 60;
/// A page is held whole, and a pod is some 100 kB as a tree of JSON.
const PAGE: u32 = 50;

/// By name.
pub type Objects<T> = BTreeMap<String, T>;

/// The watch begins with the first read, so what no pool needs is never asked for.
pub struct Mirror<T> {
    source: Source<T>,
    task: OnceLock<JoinHandle<()>>,
}

#[derive(Clone)]
struct Source<T> {
    api: Api,
    config: watcher::Config,
    extract: fn(&DynamicObject) -> Option<T>,
    /// `None` until the first listing has ended.
    state: watch::Sender<Option<Result<Objects<T>, String>>>,
    wake: watch::Sender<()>,
}

impl<T: Clone + PartialEq + Send + Sync + 'static> Mirror<T> {
    /// `wake` is told of each change in what `extract` gives.
    pub fn new(
        api: Api,
        extract: fn(&DynamicObject) -> Option<T>,
        wake: &watch::Sender<()>,
    ) -> Self {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
        let (state, wake) = (watch::Sender::new(None), wake.clone());
        Self { source: Source { api, config, extract, state, wake }, task: OnceLock::new() }
    }

    pub fn only(mut self, name: &str) -> Self {
        self.source.config.field_selector = Some(format!("metadata.name={name}"));
        self
    }

    pub async fn read<R>(&self, read: impl FnOnce(&Objects<T>) -> R) -> Result<R> {
        self.task.get_or_init(|| tokio::spawn(self.source.clone().follow()));
        let mut state = self.source.state.subscribe();
        match &*state.wait_for(Option::is_some).await? {
            Some(Ok(objects)) => Ok(read(objects)),
            Some(Err(cause)) => Err(anyhow!("{cause}")),
            None => unreachable!("it was waited for"),
        }
    }

    /// Waits a while for a write of our own to show, so that the next look is not from before it.
    pub async fn catch_up(&self, shows: impl Fn(&Objects<T>) -> bool) {
        let mut state = self.source.state.subscribe();
        let shown = state.wait_for(|state| matches!(state, Some(Ok(objects)) if shows(objects)));
        timeout(RETRY, shown).await.ok();
    }
}

impl<T> Drop for Mirror<T> {
    fn drop(&mut self) {
        self.task.get().inspect(|task| task.abort());
    }
}

impl<T: Clone + PartialEq> Source<T> {
    async fn follow(self) {
        let mut refused = false;
        loop {
            let failure = self.watch(refused).await;
            refused = matches!(failure, Some(Error::WatchStartFailed(_)));
            match failure {
                Some(Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                    self.set(Ok(Objects::new()));
                    sleep(ABSENT_RETRY).await;
                }
                Some(Error::InitialListFailed(cause) | Error::WatchStartFailed(cause)) => {
                    self.set(Err(explain(cause).to_string()));
                    sleep(RETRY).await;
                }
                // Watches break off and expire. If there is more to it, the listing will tell.
                Some(_) => sleep(RETRY / 4).await,
                None => self.set(Err(TOO_SLOW.into())),
            }
        }
    }

    /// Lists and then watches, until that fails or the listing is overdue. If the last watch was
    /// `refused`, the listing counts only once this one has stood for a moment.
    async fn watch(&self, refused: bool) -> Option<Error> {
        let mut events = pin!(watcher(self.api.clone(), self.config.clone()));
        let (mut listed, mut due) = (Some(Objects::new()), None);
        loop {
            if due.take_if(|due| Instant::now() >= *due).is_some() {
                self.set(Ok(listed.take()?));
            }
            let patience =
                due.map_or(DEADLINE, |due| due.saturating_duration_since(Instant::now()));
            let (object, stays) = match timeout(patience, events.try_next()).await {
                Ok(Ok(Some(Event::InitApply(object) | Event::Apply(object)))) => (object, true),
                Ok(Ok(Some(Event::Delete(object)))) => (object, false),
                Ok(Ok(Some(Event::Init))) => {
                    listed = Some(Objects::new());
                    continue;
                }
                Ok(Ok(Some(Event::InitDone))) => {
                    due = Some(Instant::now() + RETRY * u32::from(refused));
                    continue;
                }
                Ok(Err(error)) => return Some(error),
                Err(_) if listed.is_none() || due.is_some() => continue,
                _ => return None,
            };
            let value = (self.extract)(&object).filter(|_| stays);
            let apply = |objects: &mut Objects<T>| match value.clone() {
                Some(value) => objects.insert(object.name_any(), value),
                None => objects.remove(&object.name_any()),
            } != value;
            if let Some(objects) = &mut listed {
                apply(objects);
            } else if self.state.send_if_modified(|it| it.iter_mut().flatten().any(apply)) {
                self.wake.send_replace(());
            }
        }
    }

    fn set(&self, state: Result<Objects<T>, String>) {
        let state = Some(state);
        if *self.state.borrow() != state {
            self.state.send_replace(state);
            self.wake.send_replace(());
        }
    }
}
