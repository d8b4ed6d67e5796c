//! Finds and reads the files that a container was given before its start.
//!
//! The engine lists them among the container's changes, together with all that the worker wrote.
//! Their times tell them apart: a file from a tar archive was modified at a whole second.

use std::{collections::HashSet, ops::RangeInclusive, path::Path};

use anyhow::{Context, Result, anyhow};
use bollard::{container::PathStatResponse, models::ContainerInspectResponse};
use bytesize::ByteSize;
use chrono::TimeDelta;
use itertools::Itertools;

use crate::{
    limits::GIVEN_FILES_BYTES,
    workers::docker::{api::EngineTime, client::DockerClient, names::GIVEN_FILES},
};

/// Compose's default folder for secrets.
const SECRETS_FOLDER: &str = "/run/secrets";
/// The times of the files are rounded, and come from the clock of the machine that runs Compose.
const CLOCK_TOLERANCE: TimeDelta = TimeDelta::seconds(30);
/// Each file that is examined costs a request, and a worker may have written thousands.
const MAX_EXAMINED_FILES: usize = 256;
/// The bits of Go's `FileMode` that are set for anything but a regular file.
const FILE_TYPE_BITS: u32 = 0x8f28_0000;

/// It does not implement `Debug`, because it holds secrets.
#[derive(Default)]
pub struct Archive {
    /// Absolute and sorted.
    pub paths: Vec<String>,
    /// The files with their owners and modes, to be extracted at the root.
    pub tar: Vec<u8>,
    /// Why a file outside the folder of secrets was left out, if one was.
    pub problem: Option<String>,
}

/// Fails if a file in the folder of secrets cannot be read. Any other file may be one that the
/// worker wrote, so it is left out, and does not cost the copies their secrets.
pub async fn read_archive(
    client: &DockerClient,
    container: &ContainerInspectResponse,
) -> Result<Archive> {
    let id = container.id.as_deref().unwrap_or_default();
    let labels = container.config.as_ref().and_then(|config| config.labels.as_ref());
    let labelled: Option<Vec<String>> =
        labels.and_then(|labels| serde_json::from_str(labels.get(GIVEN_FILES)?).ok());
    let is_labelled = labelled.is_some();
    let candidates = match labelled {
        Some(paths) => paths,
        None => find_candidates(client, id, container).await?,
    };

    let mut problem = None;
    let mut skip = |path: &str, error: anyhow::Error| {
        if is_secret(path) {
            return Err(error);
        }
        problem.get_or_insert_with(|| format!("cannot read {path}: {error:#}"));
        Ok(())
    };
    let before_start = time_before_start(container);
    let mut files = Vec::new();
    for path in candidates {
        match client.stat_path(id, &path).await {
            Ok(Some(stat))
                if is_regular_file(&stat)
                    && (is_labelled || was_given(&path, &stat, &before_start)) =>
            {
                files.push((path, stat.size.unsigned_abs()));
            }
            Ok(_) => {}
            Err(error) => skip(&path, error)?,
        }
    }
    // The limit leaves out the largest files, and secrets last of all.
    files.sort_by_key(|(path, size)| (!is_secret(path), *size));

    let mut paths = Vec::new();
    let mut archive = tar::Builder::new(Vec::new());
    let mut total_bytes = 0;
    for (path, size) in files {
        total_bytes += size;
        if total_bytes > GIVEN_FILES_BYTES {
            let limit = ByteSize(GIVEN_FILES_BYTES);
            skip(&path, anyhow!("with {path} they are over the limit of {limit}"))?;
            break;
        }
        match client.download_archive(id, &path).await {
            // The engine's archive has the file's name without its folder.
            Ok(Some(downloaded)) => {
                if let Some(entry) = tar::Archive::new(&downloaded[..]).entries()?.next() {
                    let entry = entry?;
                    let mut header = entry.header().clone();
                    archive.append_data(&mut header, path.trim_start_matches('/'), entry)?;
                    paths.push(path);
                }
            }
            Ok(None) => {}
            Err(error) => skip(&path, error)?,
        }
    }
    paths.sort();
    Ok(Archive { paths, tar: archive.into_inner()?, problem })
}

fn is_secret(path: &str) -> bool {
    Path::new(path).starts_with(SECRETS_FOLDER)
}

async fn find_candidates(
    client: &DockerClient,
    id: &str,
    container: &ContainerInspectResponse,
) -> Result<Vec<String>> {
    // Compose cannot write into such a container.
    if container.host_config.as_ref().and_then(|host| host.readonly_rootfs) == Some(true) {
        return Ok(Vec::new());
    }
    let changed = client.changed_paths(id).await?;
    let changed = changed.context("the engine's proxy forbids GET /containers/*/changes")?;
    let mounts = container.mounts.iter().flatten().filter_map(|it| it.destination.as_deref());
    Ok(likely_files(&changed, &mounts.collect_vec()).into_iter().map(String::from).collect())
}

/// The changed paths that may be given files, the likeliest first: secrets, and then files that
/// have few others beside them. A copy has the mounts already, and writing to one would change the
/// files of the host.
fn likely_files<'a>(changed: &'a [String], mounts: &[&str]) -> Vec<&'a str> {
    let folders: HashSet<_> = changed.iter().filter_map(|path| Path::new(path).parent()).collect();
    let mut files = changed.iter().map(String::as_str).collect_vec();
    files.retain(|file| {
        let path = Path::new(file);
        !folders.contains(path)
            && !mounts.iter().any(|mount| path.starts_with(mount))
            && !path.iter().any(|part| part == "__pycache__")
    });
    let files_in = files.iter().map(|file| Path::new(*file).parent()).counts();
    files.sort_by_key(|file| {
        let path = Path::new(*file);
        (!path.starts_with(SECRETS_FOLDER), files_in[&path.parent()], path.iter().count())
    });
    files.truncate(MAX_EXAMINED_FILES);
    files
}

fn time_before_start(container: &ContainerInspectResponse) -> RangeInclusive<EngineTime> {
    let parse = |time: Option<&String>| time.and_then(|time| time.parse::<EngineTime>().ok());
    let created = parse(container.created.as_ref()).unwrap_or_default();
    let started = parse(container.state.as_ref().and_then(|state| state.started_at.as_ref()));
    created - CLOCK_TOLERANCE..=started.unwrap_or(created).max(created) + CLOCK_TOLERANCE
}

fn was_given(
    path: &str,
    stat: &PathStatResponse,
    before_start: &RangeInclusive<EngineTime>,
) -> bool {
    let modified = stat.modification_time.as_ref().and_then(|time| time.parse::<EngineTime>().ok());
    let Some(modified) = modified else { return false };
    modified.timestamp_subsec_nanos() == 0 && (before_start.contains(&modified) || is_secret(path))
}

fn is_regular_file(stat: &PathStatResponse) -> bool {
    stat.file_mode & FILE_TYPE_BITS == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn given_files_are_examined_however_many_the_worker_wrote_and_mounts_never_are() {
        let mut changed = (0..5000).map(|n| format!("/tmp/{n}")).collect_vec();
        let others = "/tmp /etc /etc/app.ini /run /run/secrets /run/secrets/key /run/secrets/bound";
        changed.extend(others.split(' ').map(String::from));

        let files = likely_files(&changed, &["/run/secrets/bound"]);

        assert_eq!(files[..3], ["/run/secrets/key", "/etc/app.ini", "/tmp/0"]);
        assert_eq!(files.len(), MAX_EXAMINED_FILES);
    }
}
