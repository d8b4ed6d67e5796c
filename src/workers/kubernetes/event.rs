//! Records each change of a replica count as an Event, which `kubectl describe` shows.

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};

use super::{
    api::{COMPONENT_NAME, call},
    namespace::NamespaceCache,
    workload::workload_resource,
};
use crate::config::Workload;

pub async fn record_scaling_event(
    namespace: &NamespaceCache,
    workload: &Workload,
    uid: &str,
    from: u32,
    to: u32,
) -> Result<()> {
    let now = Timestamp::now();
    let name = format!("{COMPONENT_NAME}.{:x}", now.as_nanosecond());
    let resource = workload_resource(workload.kind);
    let reason = if to > from { "ScaledOut" } else { "ScaledIn" };
    let event = Event {
        metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some(resource.api_version),
            kind: Some(resource.kind),
            namespace: Some(namespace.name.clone()),
            name: Some(workload.name.clone()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        },
        type_: Some("Normal".into()),
        reason: Some(reason.into()),
        message: Some(format!("Scaled from {from} to {to}")),
        source: Some(EventSource { component: Some(COMPONENT_NAME.into()), host: None }),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        count: Some(1),
        ..Event::default()
    };
    let events: Api<Event> = Api::namespaced(namespace.client.clone(), &namespace.name);
    call(events.create(&PostParams::default(), &event)).await?;
    Ok(())
}
