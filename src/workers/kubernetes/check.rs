//! Checks whether queuepace could scale a workload, without scaling it.

use std::fmt;

use anyhow::{Result, ensure};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kube::{Api, api::PostParams};

use super::{
    api::{GRANT_ADVICE, call},
    namespace::NamespaceCache,
    records::RECORDS_CONFIG_MAP,
    workload::workload_resource,
};
use crate::config::{Workload, WorkloadKind};

/// Fails if a permission is missing, and otherwise returns warnings. It tests only the permissions
/// that an observation of the workload does not already prove.
pub async fn check_workload(
    namespace: &NamespaceCache,
    workload: &Workload,
) -> Result<Vec<String>> {
    let mut denied = Vec::new();
    for permission in required_permissions(workload) {
        if !permission.is_granted(namespace).await? {
            denied.push(permission.to_string());
        }
    }
    ensure!(
        denied.is_empty(),
        "queuepace may not {} in namespace `{}`: {GRANT_ADVICE}",
        denied.join(", "),
        namespace.name
    );

    let mut warnings = Vec::new();
    if namespace.find_workload(workload).await?.is_some_and(|summary| summary.ordered_ready) {
        warnings.push(format!(
            "{workload} starts and stops one pod at a time: \
             make it again with `podManagementPolicy: Parallel`"
        ));
    }
    Ok(warnings)
}

fn required_permissions(workload: &Workload) -> Vec<RbacPermission> {
    let resource = workload_resource(workload.kind);
    let on_workloads = |verb| RbacPermission {
        group: resource.group.clone(),
        ..RbacPermission::new(verb, &resource.plural)
    };
    let on_scale = |verb| RbacPermission {
        subresource: Some("scale"),
        object_name: Some(workload.name.clone()),
        ..on_workloads(verb)
    };
    let mut permissions = vec![
        on_workloads("watch"),
        on_scale("get"),
        on_scale("patch"),
        RbacPermission::new("watch", "pods"),
        RbacPermission::new("create", "events"),
        RbacPermission {
            object_name: Some(RECORDS_CONFIG_MAP.into()),
            ..RbacPermission::new("patch", "configmaps")
        },
    ];
    if workload.kind == WorkloadKind::Deployment {
        // This permission is for setting the deletion cost.
        permissions.push(RbacPermission::new("patch", "pods"));
    }
    permissions
}

#[derive(Default)]
struct RbacPermission {
    verb: &'static str,
    /// Empty for the core API group.
    group: String,
    resource: String,
    subresource: Option<&'static str>,
    /// `None` for all objects of the resource.
    object_name: Option<String>,
}

impl RbacPermission {
    fn new(verb: &'static str, resource: &str) -> Self {
        Self { verb, resource: resource.into(), ..Self::default() }
    }

    async fn is_granted(&self, namespace: &NamespaceCache) -> Result<bool> {
        let attributes = ResourceAttributes {
            verb: Some(self.verb.into()),
            group: Some(self.group.clone()),
            resource: Some(self.resource.clone()),
            subresource: self.subresource.map(String::from),
            namespace: Some(namespace.name.clone()),
            name: self.object_name.clone(),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            non_resource_attributes: None,
        };
        let review = SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() };
        let reviews: Api<SelfSubjectAccessReview> = Api::all(namespace.client.clone());
        let review = call(reviews.create(&PostParams::default(), &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

impl fmt::Display for RbacPermission {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        match self.subresource {
            Some(subresource) => write!(f, "/{subresource}"),
            None => Ok(()),
        }
    }
}
