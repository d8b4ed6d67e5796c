//! The connection to a Kubernetes cluster.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use kube::Client;

use super::{api, namespace::NamespaceCache};

pub struct KubernetesCluster {
    client: Client,
    namespaces: Mutex<HashMap<String, Arc<NamespaceCache>>>,
}

impl KubernetesCluster {
    pub async fn connect() -> Result<Self> {
        Ok(Self { client: api::connect().await?, namespaces: Mutex::default() })
    }

    /// `None` selects the namespace of the kubeconfig's context.
    pub fn namespace(&self, name: Option<&str>) -> Arc<NamespaceCache> {
        let name = name.unwrap_or(self.client.default_namespace());
        let create = || Arc::new(NamespaceCache::new(self.client.clone(), name));
        self.namespaces.lock().unwrap().entry(name.into()).or_insert_with(create).clone()
    }
}
