//! The real engines. Each is connected to when a pool first needs it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::join_all;
use itertools::Itertools;
use tokio::{sync::OnceCell, time::timeout};

use super::{
    ConsumerLookup, Discovery, Docker, EngineSet, LabelledService, LeaderFence, Reconciler,
    kubernetes::Kubernetes,
    replicas::{self, ReplicaPool, Replicated},
    swarm::Swarm,
};
use crate::{
    config::{PoolSettings, ServiceRef, Settings, WorkloadKind},
    model::{Resource, ResourceUsage},
};

/// New settings, and what the other engines have found, wait for a search no longer than this.
const SEARCH_DEADLINE: Duration = Duration::from_secs(10);

/// Where labels are looked for.
#[derive(Clone, Copy)]
enum Place {
    Compose,
    Swarm,
    Kubernetes(WorkloadKind),
}

const PLACES: [Place; 4] = [
    Place::Compose,
    Place::Swarm,
    Place::Kubernetes(WorkloadKind::Deployment),
    Place::Kubernetes(WorkloadKind::StatefulSet),
];

pub struct Engines {
    project: String,
    docker: OnceCell<Docker>,
    swarm: OnceCell<Arc<Swarm>>,
    kubernetes: OnceCell<Kubernetes>,
    /// What was last found in each of the `PLACES`.
    known: Mutex<[Vec<LabelledService>; 4]>,
}

impl Engines {
    pub fn new(project: &str) -> Self {
        let (docker, swarm, kubernetes, known) = Default::default();
        Self { project: project.into(), docker, swarm, kubernetes, known }
    }

    /// Fails with what would keep the workers from starting, or returns what is worth knowing.
    pub async fn check(&self, pool: &PoolSettings) -> Result<Vec<String>> {
        let service = pool.target.service_ref();
        let Some(mut engine) = self.replicated(service.as_ref(), pool.start_timeout).await? else {
            return self.docker().await?.check(&self.project, pool).await;
        };
        let view = engine.look().await?;
        if let Some(obstacle) = &view.obstacle {
            bail!("{obstacle}");
        }
        let mut notes = Vec::from_iter(replicas::grace_note(&view, pool));
        notes.extend(view.listing().warnings.iter().map(ToString::to_string));
        if let Some(ServiceRef::Kubernetes(workload)) = &service {
            notes.extend(self.kubernetes().await?.check(workload).await?);
        }
        Ok(notes)
    }

    /// Fails with why the pool's engine cannot tell its use of `resource`.
    pub async fn check_usage(&self, pool: &PoolSettings, resource: Resource) -> Result<()> {
        if let Some(cause) = replicas::unmeasured(&pool.target, resource) {
            bail!(cause);
        }
        if let Some(ServiceRef::Kubernetes(workload)) = pool.target.service_ref() {
            let usage = self.kubernetes().await?.usage(&workload, Duration::ZERO).await?;
            ensure!(
                resource != Resource::Memory || usage.iter().all(|it| it.memory.is_some()),
                "it is a percentage of the memory limit, or else of the request: \
                 give each container of {workload} one"
            );
        }
        Ok(())
    }

    /// Lets go of the whole project, and returns how many workers were drained.
    pub async fn down(
        &self,
        settings: &Settings,
        pools: &[PoolSettings],
        say: fn(String),
    ) -> Result<u32> {
        let of_docker = async {
            if !settings.uses_docker() {
                return Ok(0);
            }
            self.docker().await?.down(&self.project, pools, say).await
        };
        let of_clusters =
            pools.iter().filter(|pool| pool.target.is_replicated()).map(async |pool| {
                let service = pool.target.service_ref();
                self.let_go(&pool.name, service.as_ref(), pool.drain_timeout, say).await
            });
        let (first, others) = tokio::join!(of_docker, join_all(of_clusters));
        let (drained, errors): (Vec<u32>, Vec<_>) =
            others.into_iter().chain([first]).partition_result();
        ensure!(
            errors.is_empty(),
            "{}",
            errors.iter().map(|it| format!("{it:#}")).unique().join("\nerror: ")
        );
        Ok(drained.into_iter().sum())
    }

    async fn let_go(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain: Duration,
        say: fn(String),
    ) -> Result<u32> {
        let service = match self.replicated(service, Duration::MAX).await?.zip(service) {
            Some((mut engine, service)) => {
                return replicas::release(&mut *engine, service, drain, say).await;
            }
            None => service.map(ServiceRef::name),
        };
        self.docker().await?.release(&self.project, pool, service, drain).await
    }

    /// `None` for workers on Docker alone.
    async fn replicated(
        &self,
        service: Option<&ServiceRef>,
        start_timeout: Duration,
    ) -> Result<Option<Box<dyn Replicated>>> {
        Ok(match service {
            Some(ServiceRef::Swarm(name)) => Some(self.swarm().await?.service(name)),
            Some(ServiceRef::Kubernetes(it)) => {
                Some(self.kubernetes().await?.workload(it, start_timeout))
            }
            _ => None,
        })
    }

    async fn search(&self, place: Place, settings: &Settings) -> Result<Vec<LabelledService>> {
        match (place, &settings.namespace) {
            (Place::Kubernetes(kind), Some(namespace)) => {
                self.kubernetes().await?.annotated(namespace, kind).await
            }
            (Place::Compose, _) if settings.uses_docker() => {
                let services = self.docker().await?.labelled(&self.project).await?.into_iter();
                let labelled = services.filter_map(|(name, labels)| {
                    LabelledService::new(&name, ServiceRef::Compose(name.clone()), labels)
                });
                Ok(labelled.collect())
            }
            (Place::Swarm, _) if settings.uses_docker() => {
                self.swarm().await?.labelled(&self.project).await
            }
            _ => Ok(Vec::new()),
        }
    }

    async fn docker(&self) -> Result<&Docker> {
        self.docker.get_or_try_init(Docker::connect).await
    }

    async fn swarm(&self) -> Result<&Arc<Swarm>> {
        self.swarm.get_or_try_init(Swarm::connect).await
    }

    async fn kubernetes(&self) -> Result<&Kubernetes> {
        self.kubernetes.get_or_try_init(|| Box::pin(Kubernetes::connect())).await
    }
}

#[async_trait]
impl EngineSet for Engines {
    async fn reconciler(
        &self,
        pool: &PoolSettings,
        fence: Arc<dyn LeaderFence>,
        consumers: Arc<dyn ConsumerLookup>,
    ) -> Result<Box<dyn Reconciler>> {
        Ok(match self.replicated(pool.target.service_ref().as_ref(), pool.start_timeout).await? {
            Some(engine) => Box::new(ReplicaPool::new(engine, pool, fence, consumers)),
            None => Box::new(self.docker().await?.pool(&self.project, pool, fence, consumers)),
        })
    }

    async fn labelled(&self, settings: &Settings) -> Discovery {
        let answers = join_all(PLACES.map(async |place| {
            let answer = timeout(SEARCH_DEADLINE, self.search(place, settings)).await.ok();
            answer.context(match place {
                Place::Kubernetes(_) => {
                    "Kubernetes does not answer in time: check it with `kubectl get pods`"
                }
                _ => "the Docker engine does not answer in time: check it with `docker info`",
            })?
        }))
        .await;
        let (mut known, mut failures) = (self.known.lock().unwrap(), Vec::new());
        for ((place, known), answer) in PLACES.iter().zip(&mut *known).zip(answers) {
            match answer {
                Ok(found) => *known = found,
                Err(error) => failures.push((place, format!("{error:#}"))),
            }
        }
        let found = known.concat();
        // Docker is searched unasked, and a pool of its own tells of its trouble.
        let none = found.is_empty() && settings.pools.is_empty();
        failures.retain(|(place, _)| none || matches!(place, Place::Kubernetes(_)));
        Discovery {
            found,
            failures: failures.into_iter().map(|(_, cause)| cause).unique().collect(),
        }
    }

    fn unsupported_resource(&self, pool: &PoolSettings, resource: Resource) -> Option<String> {
        replicas::unmeasured(&pool.target, resource)
    }

    async fn usage(&self, pool: &PoolSettings) -> Result<Vec<ResourceUsage>> {
        match pool.target.service_ref() {
            Some(ServiceRef::Kubernetes(it)) => {
                self.kubernetes().await?.usage(&it, pool.policy.warmup).await
            }
            Some(ServiceRef::Swarm(_)) => bail!("Swarm does not measure what its tasks use"),
            _ => self.docker().await?.usage(&self.project, &pool.name).await,
        }
    }

    async fn release(
        &self,
        pool: &str,
        service: Option<&ServiceRef>,
        drain: Duration,
    ) -> Result<u32> {
        self.let_go(pool, service, drain, |line| tracing::info!("{line}")).await
    }

    async fn remaining(&self, pool: &str, service: Option<&ServiceRef>) -> Result<u32> {
        match self.replicated(service, Duration::MAX).await? {
            Some(mut engine) => {
                let fleet = engine.look().await?.listing().fleet();
                Ok(fleet.size() + fleet.draining)
            }
            None => self.docker().await?.remaining(&self.project, pool).await,
        }
    }
}
