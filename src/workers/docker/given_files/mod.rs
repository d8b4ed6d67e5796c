//! The files that Compose writes into a container, which its copies need too.
//!
//! A secret or a config that comes from `environment` or `content` is not a mount. Compose writes
//! it into the container before the start. queuepace reads these files from the template and keeps
//! them in memory only.

mod find;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
pub use find::{Archive, read_archive};
use tokio::{sync::watch, time::timeout};

use super::{api::EngineTime, client::DockerClient, plan::Container, template::is_original};
use crate::supervisor::Supervisor;

/// Workers are started without the files only when this many reads in a row have failed.
const READ_ATTEMPTS: u32 = 2;
/// The delay after a failed read doubles from the first to the second of these.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);
/// How often an engine that does not respond is asked again.
const ENGINE_RETRY_DELAY: Duration = Duration::from_secs(1);
const WRITE_FORBIDDEN: &str = "the engine's proxy forbids PUT /containers/*/archive";

/// `None` until the files have been read. The error is the cause of a failure.
type ReadOutcome = Option<Result<Arc<Archive>, String>>;

/// The files of one template, which may still be being read. Clones share them.
#[derive(Clone)]
pub struct GivenFiles {
    outcome: watch::Receiver<ReadOutcome>,
    write_is_forbidden: Arc<AtomicBool>,
}

impl GivenFiles {
    /// Waits until the files have been read. Returns `None` if they cannot be.
    pub async fn archive(&mut self) -> Result<Option<Arc<Archive>>> {
        let outcome = self.outcome.wait_for(Option::is_some).await.ok();
        let outcome = outcome.context("the service's container was removed while it was copied")?;
        Ok(outcome.clone().and_then(Result::ok))
    }

    /// Writes the files into a container that has not started, if that is allowed.
    pub async fn write(&self, client: &DockerClient, id: &str, archive: &Archive) -> Result<()> {
        if !archive.paths.is_empty() {
            let allowed = client.upload_archive(id, archive.tar.clone()).await?;
            self.write_is_forbidden.store(!allowed, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Whether a file has been read that is not among those in a copy's label.
    pub fn has_more_than(&self, label: Option<&str>) -> bool {
        let Some(Ok(archive)) = &*self.outcome.borrow() else { return false };
        let given = label.and_then(|label| serde_json::from_str::<Vec<String>>(label).ok());
        !archive.paths.iter().all(|path| given.as_ref().is_some_and(|given| given.contains(path)))
    }

    /// Says why copies lack the files, if they do.
    pub fn warning(&self) -> Option<String> {
        match &*self.outcome.borrow() {
            Some(Err(cause)) => Some(cannot_copy(cause)),
            Some(Ok(archive)) if archive.problem.is_some() => {
                archive.problem.as_deref().map(may_lack_file)
            }
            _ => self
                .write_is_forbidden
                .load(Ordering::Relaxed)
                .then(|| cannot_copy(WRITE_FORBIDDEN)),
        }
    }
}

pub fn cannot_copy(cause: &str) -> String {
    format!(
        "copies lack any secret or config that Compose takes from `environment` or `content` \
         ({cause}): allow the calls to `changes` and `archive`, or give such files as `file`"
    )
}

pub fn may_lack_file(problem: &str) -> String {
    format!(
        "copies lack a file of the service's container ({problem}): if it is a config or a secret, \
         give it as `file`"
    )
}

/// Reads the files of a service's template in the background, before a copy needs them.
#[derive(Default)]
pub struct TemplateFiles(Option<FileReader>);

struct FileReader {
    version: String,
    /// The task that reads the files ends when this is dropped.
    source: watch::Sender<ContainerRun>,
    files: GivenFiles,
}

#[derive(Clone, PartialEq)]
struct ContainerRun {
    id: String,
    started_at: Option<EngineTime>,
}

impl TemplateFiles {
    pub fn follow(&mut self, client: &DockerClient, template: Option<&Container>) {
        let Some(template) = template else {
            // The files of a template that was removed are kept, so that it can be restored.
            self.0.take_if(|reader| reader.files.outcome.borrow().is_none());
            return;
        };
        let run = ContainerRun { id: template.id.clone(), started_at: template.started_at };
        match &self.0 {
            // Compose may give other contents to a new container of the same version.
            Some(reader)
                if reader.version == template.version
                    && (!is_original(template) || reader.source.borrow().id == run.id) =>
            {
                if *reader.source.borrow() != run {
                    reader.source.send_replace(run);
                }
            }
            _ => {
                let (source, source_receiver) = watch::channel(run);
                let (outcome_sender, outcome) = watch::channel(None);
                tokio::spawn(supervise_reading(client.clone(), source_receiver, outcome_sender));
                let files = GivenFiles { outcome, write_is_forbidden: Arc::default() };
                self.0 = Some(FileReader { version: template.version.clone(), source, files });
            }
        }
    }

    pub fn files(&self) -> Option<GivenFiles> {
        self.0.as_ref().map(|reader| reader.files.clone())
    }
}

async fn supervise_reading(
    client: DockerClient,
    mut source: watch::Receiver<ContainerRun>,
    outcome: watch::Sender<ReadOutcome>,
) {
    let supervisor = Supervisor::new("the task that reads a service's secrets and configs");
    while supervisor.attempt(keep_reading(&client, &mut source, &outcome)).await.is_none()
        && source.has_changed().is_ok()
    {
        // Starts wait for the first outcome.
        if supervisor.is_crash_looping() && outcome.borrow().is_none() {
            outcome.send_replace(supervisor.problem().map(Err));
        }
    }
}

async fn keep_reading(
    client: &DockerClient,
    source: &mut watch::Receiver<ContainerRun>,
    outcome: &watch::Sender<ReadOutcome>,
) {
    let mut failures = 0;
    let mut known = loop {
        let id = source.borrow_and_update().id.clone();
        let delay = match client.inspect(&id).await {
            Ok(Some(details)) => match read_archive(client, &details).await {
                Ok(archive) if archive.problem.is_none() => break Arc::new(archive),
                incomplete => {
                    failures += 1;
                    let incomplete = incomplete.map(Arc::new).map_err(|error| format!("{error:#}"));
                    let known_files = outcome.borrow().as_ref().map_or(0, count_files);
                    if failures >= READ_ATTEMPTS && count_files(&incomplete) >= known_files {
                        outcome.send_replace(Some(incomplete));
                    }
                    MIN_RETRY_DELAY
                        .saturating_mul(2_u32.saturating_pow(failures - 1))
                        .min(MAX_RETRY_DELAY)
                }
            },
            _ => ENGINE_RETRY_DELAY,
        };
        if let Ok(Err(_closed)) = timeout(delay, source.changed()).await {
            return;
        }
    };
    outcome.send_replace(Some(Ok(known.clone())));

    // Compose writes the files again at each of its starts, with the contents of that time.
    while !known.paths.is_empty() && source.changed().await.is_ok() {
        let id = source.borrow_and_update().id.clone();
        if let Ok(Some(details)) = client.inspect(&id).await
            && let Ok(archive) = read_archive(client, &details).await
            && archive.paths == known.paths
            && archive.problem.is_none()
        {
            known = Arc::new(archive);
            outcome.send_replace(Some(Ok(known.clone())));
        }
    }
}

fn count_files(read: &Result<Arc<Archive>, String>) -> usize {
    read.as_ref().map_or(0, |archive| archive.paths.len())
}
