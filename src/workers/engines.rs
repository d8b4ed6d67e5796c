//! The real engines. Each is connected to when a pool first needs it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::{Docker, Engine, Labelled, Mandate, Search, Workers};
use crate::{
    config::{Deployed, Pool, Settings},
    model::Usage,
};

pub struct Engines {
    project: String,
    docker: OnceCell<Docker>,
    known: Mutex<Vec<Labelled>>,
}

impl Engines {
    pub fn new(project: &str) -> Self {
        Self { project: project.into(), docker: OnceCell::new(), known: Mutex::default() }
    }

    /// Fails with what would keep the workers from starting, or returns what is worth knowing.
    pub async fn check(&self, pool: &Pool) -> Result<Vec<String>> {
        self.docker().await?.check(&self.project, pool).await
    }

    /// Lets go of the whole project, and returns how many workers were drained.
    pub async fn down(&self, pools: &[Pool], say: fn(String)) -> Result<u32> {
        self.docker().await?.down(&self.project, pools, say).await
    }

    async fn docker(&self) -> Result<&Docker> {
        self.docker.get_or_try_init(Docker::connect).await
    }
}

#[async_trait]
impl Engine for Engines {
    async fn workers(&self, pool: &Pool, mandate: Arc<dyn Mandate>) -> Result<Box<dyn Workers>> {
        anyhow::ensure!(!pool.target.is_replicated(), "clusters cannot be scaled yet");
        Ok(Box::new(self.docker().await?.pool(&self.project, pool, mandate)))
    }

    async fn labelled(&self, settings: &Settings) -> Search {
        let asked = async { self.docker().await?.labelled(&self.project).await }.await;
        let mut known = self.known.lock().unwrap();
        let failure = asked.map(|services| {
            *known = Vec::from_iter(services.into_iter().map(|(name, labels)| Labelled {
                service: Deployed::Compose(name.clone()),
                name,
                labels,
            }))
        });
        Search {
            found: known.clone(),
            failures: Vec::from_iter(
                failure
                    .err()
                    .filter(|_| known.is_empty() && settings.pools.is_empty())
                    .map(|error| format!("{error:#}")),
            ),
        }
    }

    async fn usage(&self, pool: &Pool) -> Result<Vec<Usage>> {
        self.docker().await?.usage(&self.project, &pool.name).await
    }

    async fn release(
        &self,
        pool: &str,
        service: Option<&Deployed>,
        drain: Duration,
    ) -> Result<u32> {
        let service = match service {
            Some(Deployed::Compose(service)) => Some(service.as_str()),
            _ => None,
        };
        self.docker().await?.release(&self.project, pool, service, drain).await
    }
}
