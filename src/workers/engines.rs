//! The real engines. Each is connected to when a pool first needs it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::{Docker, Engine, Mandate, Workers};
use crate::{config::Pool, model::Usage};

pub struct Engines {
    project: String,
    docker: OnceCell<Docker>,
}

impl Engines {
    pub fn new(project: &str) -> Self {
        Self { project: project.into(), docker: OnceCell::new() }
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
        Ok(Box::new(self.docker().await?.pool(&self.project, pool, mandate)))
    }

    async fn labelled(&self) -> Result<Vec<(String, HashMap<String, String>)>> {
        self.docker().await?.labelled(&self.project).await
    }

    async fn usage(&self, pool: &str) -> Result<Vec<Usage>> {
        self.docker().await?.usage(&self.project, pool).await
    }

    async fn release(&self, pool: &str, service: Option<&str>, drain: Duration) -> Result<u32> {
        self.docker().await?.release(&self.project, pool, service, drain).await
    }
}
