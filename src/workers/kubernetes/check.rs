//! Whether a workload could be scaled, without scaling it.

use anyhow::{Result, ensure};
use kube::api::PostParams;
use serde_json::json;

use super::{
    Kubernetes, MARKS,
    api::{Api, CONFIG_MAPS, EVENTS, GRANT, Kind, PODS, REVIEWS, call},
};
use crate::config::{Workload, WorkloadKind};

impl Kubernetes {
    /// Fails with the verbs that are not granted, of those that a look at it has not tried.
    pub async fn check(&self, workload: &Workload) -> Result<Vec<String>> {
        let place = self.namespace(workload.namespace.as_deref());
        let (own, name) = (Kind::of(workload.kind), &*workload.name);
        let mut needed = vec![
            ("watch", own, "", ""),
            ("get", own, "scale", name),
            ("patch", own, "scale", name),
            ("watch", PODS, "", ""),
            ("create", EVENTS, "", ""),
            ("patch", CONFIG_MAPS, "", MARKS),
        ];
        if workload.kind == WorkloadKind::Deployment {
            needed.push(("patch", PODS, "", ""));
        }
        let (reviews, mut denied) =
            (Api::all_with(self.client.clone(), &REVIEWS.resource()), vec![]);
        for (verb, Kind(group, .., resource), subresource, name) in needed {
            let asked = json!({
                "verb": verb,
                "group": group,
                "resource": resource,
                "subresource": subresource,
                "namespace": place.name,
                "name": name,
            });
            let review = REVIEWS.object("", json!({ "spec": { "resourceAttributes": asked } }));
            let review = call(reviews.create(&PostParams::default(), &review)).await?;
            if review.data["status"]["allowed"] != true {
                denied.push(
                    format!("{verb} {resource}/{subresource}").trim_end_matches('/').to_owned(),
                );
            }
        }
        ensure!(
            denied.is_empty(),
            "queuepace may not {} in namespace `{}`: {GRANT}",
            denied.join(", "),
            place.name
        );
        let ordered = |all: &super::mirror::Objects<super::Controller>| {
            all.get(name).is_some_and(|it| it.ordered)
        };
        let note = place.controllers(workload.kind).read(ordered).await?.then(|| {
            format!("{workload} starts and stops one pod at a time: make it again with `podManagementPolicy: Parallel`")
        });
        Ok(Vec::from_iter(note))
    }
}
