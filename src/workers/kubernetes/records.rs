//! The ConfigMap that holds the [`ScaleRecord`] of each workload in a namespace.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{ObjectMeta, Patch},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;

use super::{
    api::{call, call_unless_stale, patch_params},
    reflector::{ByName, ObjectSummary, Reflector},
};
use crate::{config::Workload, workers::replicas::ScaleRecord};

pub const RECORDS_CONFIG_MAP: &str = "queuepace-scaled";

/// A key of a ConfigMap has at most 253 characters, and the workload's kind needs some of them.
const MAX_NAME_IN_KEY: usize = 240;

pub struct ScaleRecordStore {
    api: Api<ConfigMap>,
    cache: Reflector<StoredRecords>,
}

/// The entries of the ConfigMap, by their keys.
#[derive(Clone, PartialEq)]
struct StoredRecords(HashMap<String, StoredRecord>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredRecord {
    /// The workload's uid. A workload that is recreated under the same name starts without a record.
    uid: String,
    #[serde(flatten)]
    record: ScaleRecord,
}

impl ObjectSummary for StoredRecords {
    type Object = ConfigMap;

    fn from_object(config_map: &ConfigMap) -> Option<Self> {
        let mut records = HashMap::new();
        for (key, json) in config_map.data.as_ref()? {
            if let Ok(record) = serde_json::from_str(json) {
                records.insert(key.clone(), record);
            }
        }
        Some(Self(records))
    }
}

impl ScaleRecordStore {
    pub fn new(api: Api<ConfigMap>, on_change: &watch::Sender<()>) -> Self {
        let cache = Reflector::new(api.clone(), on_change).only(RECORDS_CONFIG_MAP);
        Self { api, cache }
    }

    pub async fn get(&self, workload: &Workload, uid: &str) -> Result<Option<ScaleRecord>> {
        let key = key_of(workload);
        let stored = self.cache.read(|config_maps| find(config_maps, &key).cloned()).await?;
        Ok(stored.filter(|stored| stored.uid == uid).map(|stored| stored.record))
    }

    /// Writes the workload's record, or deletes it if `record` is `None`.
    ///
    /// `existing_uids` holds the uids of all workloads of the same kind. The records of other
    /// workloads of that kind are deleted, because those workloads no longer exist.
    pub async fn set(
        &self,
        workload: &Workload,
        uid: &str,
        record: Option<ScaleRecord>,
        existing_uids: &HashSet<String>,
    ) -> Result<()> {
        let key = key_of(workload);
        let stored = record.map(|record| StoredRecord { uid: uid.into(), record });
        // In a merge patch, a null value deletes its key.
        let mut data: BTreeMap<String, Option<String>> = BTreeMap::new();
        for orphaned_key in self.orphaned_keys(workload, existing_uids).await? {
            data.insert(orphaned_key, None);
        }
        data.insert(key.clone(), stored.as_ref().map(|stored| json!(stored).to_string()));

        let patch = Patch::Merge(json!({ "data": data }));
        let params = patch_params();
        if call_unless_stale(self.api.patch(RECORDS_CONFIG_MAP, &params, &patch)).await?.is_none() {
            self.create_config_map().await?;
            call(self.api.patch(RECORDS_CONFIG_MAP, &params, &patch)).await?;
        }
        self.cache.wait_for_write(|config_maps| find(config_maps, &key) == stored.as_ref()).await;
        Ok(())
    }

    /// Uses server-side apply, because a Role can restrict that to one name, unlike a POST.
    async fn create_config_map(&self) -> Result<()> {
        let metadata =
            ObjectMeta { name: Some(RECORDS_CONFIG_MAP.into()), ..ObjectMeta::default() };
        let empty = Patch::Apply(ConfigMap { metadata, ..ConfigMap::default() });
        call(self.api.patch(RECORDS_CONFIG_MAP, &patch_params(), &empty)).await?;
        Ok(())
    }

    async fn orphaned_keys(
        &self,
        workload: &Workload,
        existing_uids: &HashSet<String>,
    ) -> Result<Vec<String>> {
        let kind = workload.kind.key();
        self.cache
            .read(|config_maps| {
                let records = config_maps.values().flat_map(|StoredRecords(records)| records);
                records
                    .filter(|(key, _)| key.starts_with(kind))
                    .filter(|(_, stored)| !existing_uids.contains(&stored.uid))
                    .map(|(key, _)| key.clone())
                    .collect()
            })
            .await
    }
}

fn key_of(workload: &Workload) -> String {
    format!("{}.{:.MAX_NAME_IN_KEY$}", workload.kind.key(), workload.name)
}

fn find<'a>(config_maps: &'a ByName<StoredRecords>, key: &str) -> Option<&'a StoredRecord> {
    let StoredRecords(records) = config_maps.get(RECORDS_CONFIG_MAP)?;
    records.get(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_keeps_its_stored_form() {
        let record = ScaleRecord { original_count: 2, scaled_to_zero: false };
        let stored = StoredRecord { uid: "u".into(), record };
        assert_eq!(json!(stored), json!({ "uid": "u", "had": 2, "parked": false }));
    }
}
