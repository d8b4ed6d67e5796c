//! Two daemons on hosts with an engine each, on simulated time: takeovers, and tasks that fail.

mod hosts;
mod supervision;
mod takeover;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::Result;
use chrono::DateTime;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Connections, DaemonOptions, run};
use crate::{
    api::Request,
    broker::QueueSource,
    config::Settings,
    model::{Override, Status},
    report::History,
    testing,
    workers::Engines,
};
use hosts::{HostClient, HostFault, POOL, TICK, World};

struct TwoHosts {
    world: Arc<Mutex<World>>,
    settings: Settings,
    state_folder: tempfile::TempDir,
    daemons: [Option<RunningDaemon>; 2],
    /// The extremes since the pool was first complete.
    most_workers: usize,
    fewest_consumers: usize,
}

struct RunningDaemon {
    task: AbortOnDropHandle<Result<()>>,
    requests: mpsc::Sender<Request>,
}

impl TwoHosts {
    /// No daemon runs yet. The pool is to have three workers.
    fn new(max: u32) -> Self {
        let pool = format!("[pools.{POOL}]\ndocker.image = 'w'\nsla = '5s'\nmin = 3\nmax = {max}");
        Self {
            world: Arc::default(),
            settings: testing::settings(&pool).unwrap(),
            state_folder: tempfile::tempdir().unwrap(),
            daemons: Default::default(),
            most_workers: 0,
            fewest_consumers: usize::MAX,
        }
    }

    /// The first host leads and has the three workers, and the second stands by.
    async fn with_standby(max: u32) -> Self {
        let mut hosts = Self::new(max);
        hosts.start(0).await;
        hosts.start(1).await;
        hosts.run(20).await;
        assert_eq!((hosts.leader(), hosts.workers()), (Some(0), [3, 0]));
        hosts.fewest_consumers = 3;
        hosts
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// Starts a host's daemon, and runs for a second.
    async fn start(&mut self, host: usize) {
        let client = HostClient { world: self.world.clone(), host };
        let source: Arc<dyn QueueSource> = Arc::new(client.clone());
        let started_at = Instant::now();
        let options = DaemonOptions {
            settings: self.settings.clone(),
            source: None,
            project: "shop".into(),
            dry_run: false,
            folder: self.state_folder.path().join(host.to_string()),
            history: History::none().into(),
            connections: Connections {
                brokers: [(None, source)].into(),
                coordination: Arc::new(client.clone()),
                engines: Arc::new(Engines::docker_only(client.clone())),
                wall_clock: Box::new(move || {
                    client.panic_once_on(HostFault::ControlLoopPanics);
                    DateTime::UNIX_EPOCH + started_at.elapsed()
                }),
            },
        };
        let (requests, receiver) = mpsc::channel(1);
        let task = AbortOnDropHandle::new(tokio::spawn(run(options, receiver)));
        self.daemons[host] = Some(RunningDaemon { task, requests });
        self.run(1).await;
    }

    fn kill(&mut self, host: usize) {
        self.daemons[host] = None;
        self.world().leader.take_if(|leader| *leader == host);
    }

    fn set_fault(&self, host: usize, fault: impl Into<Option<HostFault>>) {
        self.world().hosts[host].fault = fault.into();
    }

    async fn run(&mut self, seconds: u64) {
        let end = Instant::now() + Duration::from_secs(seconds);
        while Instant::now() < end {
            sleep(TICK).await;
            self.most_workers = self.most_workers.max(self.workers().iter().sum());
            let mut world = self.world.lock().unwrap();
            world.finish_transitions();
            self.fewest_consumers = self.fewest_consumers.min(world.consumers());
            assert_eq!(world.starts_without_lock, 0);
        }
    }

    fn leader(&self) -> Option<usize> {
        self.world().leader
    }

    fn workers(&self) -> [usize; 2] {
        self.world().hosts.each_ref().map(|host| host.workers.len())
    }

    async fn ask<T>(&self, host: usize, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> T {
        let (reply, response) = oneshot::channel();
        let daemon = self.daemons[host].as_ref().unwrap();
        assert!(daemon.requests.send(request(reply)).await.is_ok(), "the daemon has exited");
        response.await.unwrap()
    }

    async fn status(&self, host: usize) -> Status {
        self.ask(host, |reply| Request::Status { reply }).await
    }

    /// The warnings of the project and of the pool.
    async fn warnings(&self, host: usize) -> String {
        let status = self.status(host).await;
        [&status.warnings[..], &status.pools[0].warnings].concat().join("\n")
    }

    async fn is_healthy(&self, host: usize) -> bool {
        self.ask(host, |reply| Request::Health { reply }).await
    }

    /// `None` pauses the pool.
    async fn hold(&self, host: usize, workers: Option<u32>) {
        let value = Some(Override { workers, until: None, above_max: false });
        self.ask(host, |reply| Request::SetOverride { pool: None, value, reply }).await.unwrap();
    }
}
