//! Reads and writes one workload's scale.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use chrono::{SecondsFormat, Utc};
use futures_util::future::try_join_all;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Map, Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Kubernetes, MARKS, Namespace,
    api::{CONFIG_MAPS, EVENTS, Kind, PODS, call, unless_overtaken},
    mirror::Objects,
    objects::{self, COST, Entry},
    survey,
};
use crate::{
    config::Workload,
    workers::replicas::{Mark, Permit, Removal, Replicated, Step, Unfit, View},
};

const US: &str = "queuepace";
/// The longest time between two looks.
const TICK: Duration = Duration::from_secs(2);
/// Events come in flurries, and wake every pool of the namespace.
const GATHER: Duration = Duration::from_millis(50);

struct Scale {
    namespace: Arc<Namespace>,
    workload: Workload,
    start_timeout: Duration,
    wake: watch::Receiver<()>,
    /// The workload's, as last seen.
    uid: String,
}

impl Kubernetes {
    pub fn workload(&self, workload: &Workload, start_timeout: Duration) -> Box<dyn Replicated> {
        let namespace = self.namespace(workload.namespace.as_deref());
        let (wake, workload) = (namespace.wake.subscribe(), workload.clone());
        Box::new(Scale { namespace, workload, start_timeout, wake, uid: String::new() })
    }
}

#[async_trait]
impl Replicated for Scale {
    async fn look(&mut self) -> Result<View> {
        self.wake.mark_unchanged();
        let (place, workload, key) = (&self.namespace, &self.workload, self.key());
        let controller =
            place.controllers(workload.kind).read(|all| all.get(&workload.name).cloned());
        let controller = controller.await?.ok_or_else(|| {
            Unfit(format!(
                "namespace `{0}` has no {workload}: apply it, or take its name from \
                 `kubectl -n {0} get {1}`",
                place.name,
                workload.kind.key(),
            ))
        })?;
        let pods = place.pods_of(workload).await?;
        let entry = place.marks.read(|maps| maps.get(MARKS)?.get(&key).cloned()).await?;
        let view = View {
            mark: entry.filter(|entry| entry.uid == controller.uid).map(|entry| entry.mark),
            obstacle: self.rival().await?,
            ..survey::view(workload.kind, &controller, &pods, self.start_timeout, Utc::now())
        };
        self.uid = controller.uid;
        Ok(view)
    }

    /// The order is such that a zero of ours never passes for the operator's, wherever it breaks off.
    async fn take(&mut self, seen: &View, step: &Step, permit: Permit<'_>) -> Result<()> {
        if step.count > seen.count && !self.scale(seen.count, step.count, permit).await? {
            return Ok(());
        }
        if step.mark != seen.mark && !self.mark(step.mark, permit).await? {
            return Ok(());
        }
        if step.count < seen.count {
            if seen.removal == Removal::Steered && step.count > 0 {
                self.steer(&step.victims, permit).await?;
            }
            self.scale(seen.count, step.count, permit).await?;
        }
        Ok(())
    }

    async fn changed(&mut self) {
        timeout(TICK, self.wake.changed()).await.ok();
        sleep(GATHER).await;
    }
}

impl Scale {
    /// Its key in the ConfigMap.
    fn key(&self) -> String {
        format!("{}.{:.240}", self.workload.kind.key(), self.workload.name)
    }

    /// A ScaledObject comes first, as it would make its HPA again.
    async fn rival(&self) -> Result<Option<String>> {
        let (place, workload) = (&self.namespace, &self.workload);
        let target = (workload.kind.key().into(), workload.name.clone());
        let find = |all: &Objects<_>| Some(all.iter().find(|(_, it)| **it == target)?.0.clone());
        for (kind, rivals) in [("ScaledObject", &place.scaled_objects), ("HPA", &place.hpas)] {
            if let Some(name) = rivals.read(find).await? {
                return Ok(Some(format!(
                    "the {kind} `{name}` scales {workload} too, so queuepace leaves it alone: \
                     run `kubectl -n {} delete {} {name}`",
                    place.name,
                    kind.to_lowercase(),
                )));
            }
        }
        Ok(None)
    }

    /// Returns whether it was done.
    async fn scale(&self, from: u32, to: u32, permit: Permit<'_>) -> Result<bool> {
        let Workload { kind, name, .. } = &self.workload;
        let api = self.namespace.api(Kind::of(*kind));
        // Each change of the workload's status changes its version too.
        for _ in 0..5 {
            let now = unless_overtaken(api.get_subresource("scale", name)).await?;
            let Some(now) = now.filter(|now| objects::count(now) == from) else { break };
            if !permit.holds().await {
                break;
            }
            let version = json!({ "resourceVersion": now.metadata.resource_version });
            let patch = Patch::Merge(json!({ "metadata": version, "spec": { "replicas": to } }));
            if unless_overtaken(api.patch_subresource("scale", name, &as_us(), &patch))
                .await?
                .is_some()
            {
                self.announce(from, to).await;
                let shows = |all: &Objects<objects::Controller>| {
                    all.get(name).is_none_or(|it| it.count != from)
                };
                self.namespace.controllers(*kind).catch_up(shows).await;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether it was done.
    async fn mark(&self, mark: Option<Mark>, permit: Permit<'_>) -> Result<bool> {
        if !permit.holds().await {
            return Ok(false);
        }
        let (api, key) = (self.namespace.api(CONFIG_MAPS), self.key());
        let entry = mark.map(|mark| Entry { uid: self.uid.clone(), mark });
        let value = entry.as_ref().map(|entry| json!(entry).to_string());
        let mut data =
            Map::from_iter(self.orphans().await?.into_iter().map(|key| (key, Value::Null)));
        data.insert(key.clone(), value.into());
        let (patch, params) = (Patch::Merge(json!({ "data": data })), as_us());
        if unless_overtaken(api.patch(MARKS, &params, &patch)).await?.is_none() {
            // Unlike a POST, this can be allowed for one name alone.
            let empty = Patch::Apply(json!(CONFIG_MAPS.object(MARKS, json!({}))));
            call(api.patch(MARKS, &params, &empty)).await?;
            call(api.patch(MARKS, &params, &patch)).await?;
        }
        self.namespace
            .marks
            .catch_up(|maps| maps.get(MARKS).and_then(|it| it.get(&key)) == entry.as_ref())
            .await;
        Ok(true)
    }

    /// The keys of the workloads of this kind that have been deleted.
    async fn orphans(&self) -> Result<Vec<String>> {
        let (place, kind) = (&self.namespace, self.workload.kind);
        let uids =
            |all: &Objects<objects::Controller>| all.values().map(|it| it.uid.clone()).collect();
        let uids: HashSet<_> = place.controllers(kind).read(uids).await?;
        let orphaned = |(key, entry): (&String, &Entry)| {
            (key.starts_with(kind.key()) && !uids.contains(&entry.uid)).then(|| key.clone())
        };
        place.marks.read(|maps| maps.values().flatten().filter_map(orphaned).collect()).await
    }

    /// Makes the victims cheaper to delete than any other pod, such as one that was once idle.
    async fn steer(&self, victims: &[String], permit: Permit<'_>) -> Result<()> {
        let pods = self.namespace.pods_of(&self.workload).await?;
        let staying = pods.into_iter().filter(|(_, pod)| pod.deadline.is_none());
        let (going, others): (Vec<_>, Vec<_>) =
            staying.partition(|(name, _)| victims.contains(name));
        let cost = others.iter().map(|(_, pod)| pod.cost).fold(0, i32::min).saturating_sub(1);
        let patch = json!({ "metadata": { "annotations": { COST: cost.to_string() } } });
        let (api, params, patch) = (self.namespace.api(PODS), as_us(), Patch::Merge(patch));
        let dearer =
            Vec::from_iter(going.into_iter().filter(|(_, pod)| pod.cost > cost).map(|it| it.0));
        if dearer.is_empty() || !permit.holds().await {
            return Ok(());
        }
        try_join_all(dearer.iter().map(|name| unless_overtaken(api.patch(name, &params, &patch))))
            .await?;
        let cheap = |pod: &objects::Pod| pod.cost <= cost;
        self.namespace
            .pods
            .catch_up(|all| dearer.iter().all(|name| all.get(name).is_none_or(cheap)))
            .await;
        Ok(())
    }

    /// The change is made, so a failure to tell of it is only logged.
    async fn announce(&self, from: u32, to: u32) {
        let (workload, now) = (&self.workload, Utc::now());
        let at = now.to_rfc3339_opts(SecondsFormat::Secs, true);
        let subject = Kind::of(workload.kind).resource();
        let event: Value = json!({
            "involvedObject": {
                "apiVersion": subject.api_version,
                "kind": subject.kind,
                "namespace": self.namespace.name,
                "name": workload.name,
                "uid": self.uid,
            },
            "type": "Normal",
            "reason": if to > from { "ScaledOut" } else { "ScaledIn" },
            "message": format!("Scaled from {from} to {to}"),
            "source": { "component": US },
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        });
        let event =
            EVENTS.object(&format!("{US}.{:x}", now.timestamp_nanos_opt().unwrap_or(0)), event);
        if let Err(error) =
            call(self.namespace.api(EVENTS).create(&PostParams::default(), &event)).await
        {
            tracing::warn!("cannot record an Event for {workload}: {error:#}");
        }
    }
}

fn as_us() -> PatchParams {
    PatchParams { field_manager: Some(US.into()), ..PatchParams::default() }
}
