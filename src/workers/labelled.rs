//! Services that describe a pool in their labels, and the search for them on one engine.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use anyhow::Result;
use tokio::time::timeout;

use crate::config::{LABEL_PREFIX, ServiceRef};

/// The label that names a Swarm stack, on its services and their containers.
pub const STACK_LABEL: &str = "com.docker.stack.namespace";

/// The error of a request or a search on Docker or Swarm that times out.
pub const DOCKER_TIMED_OUT: &str =
    "the Docker engine does not answer in time: check it with `docker info`";

/// Limits how long a slow engine delays new settings and the results of the other engines.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A service with `queuepace.*` labels, or a Kubernetes workload with such annotations.
#[derive(Clone)]
pub struct LabelledService {
    /// The name of the service's pool.
    pub name: String,
    pub service: ServiceRef,
    pub labels: HashMap<String, String>,
}

impl LabelledService {
    /// Returns `None` if no label is meant for queuepace.
    pub(super) fn new(
        name: &str,
        service: ServiceRef,
        labels: HashMap<String, String>,
    ) -> Option<Self> {
        if !labels.keys().any(|key| key.starts_with(LABEL_PREFIX)) {
            return None;
        }
        Some(Self { name: name.into(), service, labels })
    }
}

/// The outcome of one or more searches for labelled services.
#[derive(Default)]
pub struct Discovery {
    pub found: Vec<LabelledService>,
    /// The error of each search that failed.
    pub failures: Vec<String>,
}

/// A repeated search that remembers its last result, so that an outage of the engine does not
/// remove the engine's pools.
#[derive(Default)]
pub struct ServiceSearch {
    last_found: Mutex<Vec<LabelledService>>,
}

impl ServiceSearch {
    /// Runs `search`. If it fails or times out, returns the last result along with the error.
    pub async fn run(
        &self,
        search: impl Future<Output = Result<Vec<LabelledService>>>,
        timeout_message: &str,
    ) -> Discovery {
        let outcome = timeout(SEARCH_TIMEOUT, search).await;
        let mut last_found = self.last_found.lock().unwrap();
        let mut failures = Vec::new();
        match outcome {
            Ok(Ok(found)) => *last_found = found,
            Ok(Err(error)) => failures.push(format!("{error:#}")),
            Err(_elapsed) => failures.push(timeout_message.into()),
        }
        Discovery { found: last_found.clone(), failures }
    }
}
