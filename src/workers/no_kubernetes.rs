//! Stands for Kubernetes in a build without it.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{LabelledService, replicas::Replicated};
use crate::{
    config::{Workload, WorkloadKind},
    model::ResourceUsage,
};

pub enum Kubernetes {}

impl Kubernetes {
    pub async fn connect() -> Result<Self> {
        bail!("this queuepace was built without Kubernetes: build it with `--features kubernetes`")
    }

    pub async fn annotated(&self, _: &str, _: WorkloadKind) -> Result<Vec<LabelledService>> {
        match *self {}
    }

    pub fn workload(&self, _: &Workload, _: Duration) -> Box<dyn Replicated> {
        match *self {}
    }

    pub async fn usage(&self, _: &Workload, _: Duration) -> Result<Vec<ResourceUsage>> {
        match *self {}
    }

    pub async fn check(&self, _: &Workload) -> Result<Vec<String>> {
        match *self {}
    }
}
