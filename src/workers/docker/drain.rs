//! Sends each worker exactly one stop signal, even across a restart of queuepace.
//!
//! Many workers abort their job on a second signal. A container is therefore renamed with
//! [`StopMark::Pending`] before its signal, and with [`StopMark::Confirmed`] after it. If a
//! container is found with the pending mark, the engine's events show whether it was signalled.

use std::{collections::HashMap, mem, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    client::DockerClient,
    connection::Docker,
    names::{self, StopMark},
    plan::{Container, ContainerPhase, ContainerRole, StoppedBy},
    signal::SIGCONT,
    signal_route::SignalRoute,
};
use crate::workers::LeaderFence;

/// How often the events are checked for a signal that was requested. Most idle workers have
/// exited before the first check, and are not renamed a second time.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);
/// Within this time, an engine that responds has carried out any request that was abandoned.
const ABANDONED_REQUEST_TIME: Duration = Duration::from_secs(3);

/// Renames a container to show that queuepace stops its current or last run. Returns the container
/// with its new name.
pub async fn mark(
    client: &DockerClient,
    container: &Container,
    mark: StopMark,
) -> Result<Container> {
    let Some(marked) = with_mark(client, container, mark).await? else {
        return Ok(container.clone());
    };
    client.rename(&marked.id, &marked.name).await?;
    Ok(marked)
}

/// The container with the name that [`mark`] would give it, or `None` if it no longer exists.
pub async fn with_mark(
    client: &DockerClient,
    container: &Container,
    mark: StopMark,
) -> Result<Option<Container>> {
    let details = client.inspect(&container.id).await?;
    let Some(started_at) = details.and_then(|details| details.state?.started_at) else {
        return Ok(None);
    };
    let name = names::marked(&container.name, mark, &started_at);
    Ok(Some(Container { name, ..container.clone() }))
}

pub async fn unmark(client: &DockerClient, container: &Container) -> Result<()> {
    client.rename(&container.id, names::without_stop_mark(&container.name)).await
}

/// Signals a container that has the pending mark, and confirms the mark if it keeps running.
pub async fn signal(docker: &Docker, marked: &Container, route: &SignalRoute) -> Result<()> {
    if matches!(marked.phase, ContainerPhase::Restarting(_)) {
        return cancel_restart(docker, marked).await;
    }
    let SignalRoute::BehindShell(route) = route else {
        return signal_main_process(docker, marked).await;
    };
    // The engine must hear of the stop too, or the restart policy would start the container again.
    // That comes first, so that a crash of queuepace can lose the signal but never repeat it.
    if route.shell_dies_on_signal {
        docker.client.signal(&marked.id, SIGCONT).await?;
        confirm_mark(&docker.client, marked).await.ok();
    } else {
        signal_main_process(docker, marked).await?;
    }
    docker.client.exec(&marked.id, route.command.clone()).await
}

/// The engine cannot rename a container that waits for its restart, so it is marked afterwards.
async fn cancel_restart(docker: &Docker, container: &Container) -> Result<()> {
    signal_main_process(docker, container).await?;
    mark(&docker.client, container, StopMark::Confirmed).await.map(drop)
}

async fn signal_main_process(docker: &Docker, marked: &Container) -> Result<()> {
    let signals = || docker.events.run_events(&marked.id).signals;
    let signals_before = signals();
    let signal_event = async {
        sleep(CONFIRM_INTERVAL).await;
        while signals() == signals_before {
            sleep(CONFIRM_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        result = docker.client.stop(&marked.id) => return result,
        () = signal_event => {}
    }
    // The rename can fail while the container exits. If it keeps running, `repair_stop_marks` retries.
    confirm_mark(&docker.client, marked).await.ok();
    Ok(())
}

async fn confirm_mark(client: &DockerClient, container: &Container) -> Result<()> {
    let Some(name) = names::confirmed(&container.name) else { return Ok(()) };
    client.rename(&container.id, &name).await
}

/// The stop signals of one pool. Both maps are keyed by container id.
#[derive(Default)]
pub struct StopSignals {
    /// These tasks outlive the reconciler, so that a reload does not separate a mark from its
    /// signal.
    sending: HashMap<String, JoinHandle<Result<()>>>,
    unconfirmed: HashMap<String, SignalCheck>,
}

/// The steps in finding out whether a container with the pending mark was signalled.
enum SignalCheck {
    /// A stop request from another process, or one that timed out, may still reach the engine.
    WaitingSince(Instant),
    /// All events were read after that wait. If the next observation shows no signal, none was sent.
    EventsRead,
}

impl StopSignals {
    /// Signals a container that has the pending mark, in the background.
    pub fn send(
        &mut self,
        docker: &Docker,
        marked: Container,
        route: SignalRoute,
        fence: Arc<dyn LeaderFence>,
    ) {
        let docker = docker.clone();
        let id = marked.id.clone();
        let task = tokio::spawn(async move {
            // The engine may have hung during the rename. If this instance may no longer act, the
            // one that may removes the mark in `repair_stop_marks`.
            if !fence.may_stop_or_rename().await {
                return Ok(());
            }
            let outcome = signal(&docker, &marked, &route).await;
            outcome.inspect_err(|error| warn!("cannot stop {}: {error}", marked.name))
        });
        self.sending.insert(id, task);
    }

    /// Until a container whose restart is being cancelled has its mark, it would look as if the
    /// operator had stopped it, and it must not be started again.
    pub fn show_cancelled_restarts(&self, containers: &mut [Container]) {
        for container in containers.iter_mut().filter(|it| self.sending.contains_key(&it.id)) {
            if container.stopped_by == Some(StoppedBy::Queuepace) {
                continue;
            }
            if let ContainerPhase::Exited(exit) = container.phase {
                container.phase = ContainerPhase::Restarting(exit);
            }
            container.stopped_by = Some(StoppedBy::Queuepace);
        }
    }

    /// Forgets the tasks that have finished, and returns the errors by container id. Call it before
    /// observing the containers, so that the observation shows what those tasks did.
    pub fn take_failures(&mut self) -> Vec<(String, anyhow::Error)> {
        let finished = self.sending.extract_if(|_, task| task.is_finished());
        finished.filter_map(|(id, task)| Some((id, task.now_or_never()?.ok()?.err()?))).collect()
    }

    /// Renames the containers whose marks do not match what happened. A worker that was never
    /// signalled loses its mark, and the planner stops it again if it is still surplus.
    pub async fn repair_stop_marks(
        &mut self,
        docker: &Docker,
        containers: &[Container],
        fence: &dyn LeaderFence,
    ) -> Result<()> {
        let mut previous_checks = mem::take(&mut self.unconfirmed);
        for container in containers {
            if self.sending.contains_key(&container.id) {
                continue;
            }
            if container.signal_unconfirmed {
                let previous = previous_checks.remove(&container.id);
                self.check_signal(docker, container, previous, fence).await?;
            } else if needs_confirmed_mark(container) && fence.may_stop_or_rename().await {
                confirm_mark(&docker.client, container).await?;
            } else if has_mark_of_earlier_run(container) && fence.may_stop_or_rename().await {
                unmark(&docker.client, container).await?;
            }
        }
        Ok(())
    }

    /// Takes the next step of a [`SignalCheck`].
    async fn check_signal(
        &mut self,
        docker: &Docker,
        container: &Container,
        previous: Option<SignalCheck>,
        fence: &dyn LeaderFence,
    ) -> Result<()> {
        let next = match previous {
            None => SignalCheck::WaitingSince(Instant::now()),
            Some(SignalCheck::WaitingSince(since)) if since.elapsed() >= ABANDONED_REQUEST_TIME => {
                docker.events.catch_up().await?;
                SignalCheck::EventsRead
            }
            Some(SignalCheck::EventsRead) if fence.may_stop_or_rename().await => {
                return unmark(&docker.client, container).await;
            }
            Some(unchanged) => unchanged,
        };
        self.unconfirmed.insert(container.id.clone(), next);
        Ok(())
    }
}

/// Whether a container that needs no further signal still has the pending mark. A container that
/// is about to be removed is not worth renaming.
fn needs_confirmed_mark(container: &Container) -> bool {
    let is_kept =
        container.phase == ContainerPhase::Running || container.role != ContainerRole::Disposable;
    container.stopped_by == Some(StoppedBy::Queuepace)
        && is_kept
        && names::stop_mark(&container.name) == Some(StopMark::Pending)
}

fn has_mark_of_earlier_run(container: &Container) -> bool {
    container.phase == ContainerPhase::Running
        && container.stopped_by != Some(StoppedBy::Queuepace)
        && names::stop_mark(&container.name).is_some()
}
