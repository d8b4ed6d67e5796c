//! Where a pool's workers come from.

use std::{collections::BTreeMap, path::Path};

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    deployed::service_ref::{ServiceRef, Workload},
    file::CURLY_QUOTES,
    problem::{Problem, Within},
    values::{Parse, Secret, Strings, Text},
};
use crate::limits::{SMALL_FILE, read_text};

const MAX_WEIGHT: u32 = 1000;
/// Docker rejects a memory limit below 6 MiB.
const MIN_MEMORY_BYTES: u64 = 6 * bytesize::MIB;

/// What a pool scales.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Image(ImageSettings),
    Compose { service: String },
    Swarm { service: String },
    Kubernetes(Workload),
}

impl Target {
    /// Returns `None` for an image, whose workers belong to no deployed service.
    pub fn service_ref(&self) -> Option<ServiceRef> {
        match self {
            Self::Image(_) => None,
            Self::Compose { service } => Some(ServiceRef::Compose(service.clone())),
            Self::Swarm { service } => Some(ServiceRef::Swarm(service.clone())),
            Self::Kubernetes(workload) => Some(ServiceRef::Kubernetes(workload.clone())),
        }
    }

    /// Whether a reload may give a running pool the target `new`.
    ///
    /// Between an image and a Compose service, the workers are replaced as after a restart. After
    /// any other change of service, nothing would manage the pool's current workers.
    pub fn may_change_to(&self, new: &Target) -> bool {
        let workers_are_replaced = matches!(
            (self, new),
            (Self::Image(_), Self::Compose { .. }) | (Self::Compose { .. }, Self::Image(_))
        );
        workers_are_replaced || self.service_ref() == new.service_ref()
    }

    pub fn is_kubernetes(&self) -> bool {
        matches!(self, Self::Kubernetes(_))
    }

    /// The capacity of each size of worker that can be started.
    pub fn weights(&self) -> Vec<u32> {
        match self {
            Self::Image(ImageSettings { sizes, .. }) if !sizes.is_empty() => {
                sizes.iter().map(|size| size.weight).collect()
            }
            _ => vec![1],
        }
    }
}

/// How to run one worker from an image.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageSettings {
    pub image: String,
    /// Empty to use the image's default command.
    pub command: Vec<String>,
    pub env: BTreeMap<String, Secret>,
    pub networks: Vec<String>,
    /// `SOURCE:TARGET[:OPTIONS]`, where the source is a volume or an absolute path.
    pub mounts: Vec<String>,
    pub cpus: Option<f64>,
    /// In bytes.
    pub memory: Option<u64>,
    /// Empty if all workers are alike, with a weight of 1.
    pub sizes: Vec<WorkerSize>,
}

/// A size of worker. Its values override those of the pool.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkerSize {
    /// How many units of capacity one such worker counts for. It is unique within the pool.
    pub weight: u32,
    pub env: BTreeMap<String, Secret>,
    pub cpus: Option<f64>,
    pub memory: Option<u64>,
}

/// Workers that are copies of a Compose service.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ComposeKeys {
    pub service: String,
}

/// Workers that are started from an image.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DockerKeys {
    image: String,
    /// A list of arguments, or one string that is split as a shell would.
    command: Option<Strings>,
    /// Wins over `env_file`.
    #[serde(default)]
    env: BTreeMap<String, Secret>,
    /// Files of KEY=VALUE lines.
    env_file: Option<Strings>,
    /// One network or several.
    network: Option<Strings>,
    /// Such as "data:/data" or "./conf:/conf:ro".
    mounts: Option<Strings>,
    /// The most cores that a worker may use, such as 0.5.
    cpus: Option<Text<f64>>,
    /// The most memory that a worker may use, such as "512m".
    memory: Option<Text<MemoryLimit>>,
    /// Sizes of worker to choose from. The pool's counts are then in units of their weights.
    #[serde(default)]
    sizes: Vec<SizeKeys>,
}

/// A size of worker. What it sets wins over the pool's own settings.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SizeKeys {
    /// How many units of capacity one such worker counts for.
    weight: Text<u32>,
    #[serde(default)]
    env: BTreeMap<String, Secret>,
    cpus: Option<Text<f64>>,
    memory: Option<Text<MemoryLimit>>,
}

/// In bytes.
struct MemoryLimit(u64);

impl Parse for MemoryLimit {
    fn parse(text: &str) -> Result<Self, String> {
        // To Docker, `m`, `mb` and `mib` are all binary.
        let lower = text.to_lowercase().replace(char::is_whitespace, "");
        let size = format!("{}ib", lower.trim_end_matches(['i', 'b'])).parse::<ByteSize>();
        let bytes = match size {
            Ok(size) => Some(size.as_u64()),
            Err(_) => lower.parse().ok(),
        };
        match bytes {
            Some(bytes) if bytes >= MIN_MEMORY_BYTES => Ok(Self(bytes)),
            _ => Err(format!("`{text}` is not a size of 6m or more, such as 512m or 2g")),
        }
    }
}

impl DockerKeys {
    pub fn check(self, folder: &Path) -> Result<ImageSettings, Problem> {
        if self.image.trim().is_empty() {
            return Err(Problem::at("image", "the name is empty: name the workers' image"));
        }
        let command = match self.command {
            Some(Strings::One(line)) => shell_words::split(&line).map_err(|error| {
                Problem::at("command", format!("{error}: close it, or use a list"))
            })?,
            arguments => Strings::list(arguments),
        };
        let mut env = BTreeMap::new();
        for file in Strings::list(self.env_file) {
            env.extend(read_env_file(&folder.join(file)).within("env_file")?);
        }
        env.extend(self.env);
        let mounts = Strings::list(self.mounts).into_iter().map(|text| check_mount(&text, folder));
        Ok(ImageSettings {
            image: self.image.trim().into(),
            command,
            env,
            networks: Strings::list(self.network),
            mounts: mounts.collect::<Result<_, _>>().within("mounts")?,
            cpus: self.cpus.map(|Text(cpus)| cpus),
            memory: self.memory.map(|Text(MemoryLimit(bytes))| bytes),
            sizes: check_sizes(self.sizes).within("sizes")?,
        })
    }
}

fn check_sizes(keys: Vec<SizeKeys>) -> Result<Vec<WorkerSize>, Problem> {
    let mut sizes: Vec<WorkerSize> = Vec::new();
    for (index, size) in keys.into_iter().enumerate() {
        let SizeKeys { weight: Text(weight), env, cpus, memory } = size;
        if !(1..=MAX_WEIGHT).contains(&weight) || sizes.iter().any(|size| size.weight == weight) {
            let remedy = format!("give each size a weight of its own, from 1 to {MAX_WEIGHT}");
            return Err(Problem::at("weight", remedy)).within(index);
        }
        let cpus = cpus.map(|Text(cpus)| cpus);
        let memory = memory.map(|Text(MemoryLimit(bytes))| bytes);
        sizes.push(WorkerSize { weight, env, cpus, memory });
    }
    Ok(sizes)
}

/// Resolves a relative source path against `folder`.
fn check_mount(text: &str, folder: &Path) -> Result<String, Problem> {
    match text.split_once(':') {
        Some((source, rest)) if rest.starts_with('/') && source.starts_with('.') => {
            let source = std::path::absolute(folder.join(source))
                .map_err(|error| Problem::new(format!("cannot resolve `{source}`: {error}")))?;
            Ok(format!("{}:{rest}", source.display()))
        }
        Some((source, rest)) if rest.starts_with('/') && !source.is_empty() => Ok(text.into()),
        _ => Err(Problem::new(format!("`{text}` is not a mount: write SOURCE:/TARGET[:ro]"))),
    }
}

fn read_env_file(path: &Path) -> Result<Vec<(String, Secret)>, Problem> {
    let text = read_text(path, SMALL_FILE).map_err(Problem::new)?;
    let mut variables = Vec::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (index, line) in lines.enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let at_line = |cause| Problem::new(format!("{}:{}: {cause}", path.display(), index + 1));
        let exported =
            line.strip_prefix("export").filter(|rest| rest.starts_with(char::is_whitespace));
        let (name, value) = parse_env_variable(exported.unwrap_or(line)).map_err(at_line)?;
        if value.trim().starts_with(CURLY_QUOTES) {
            return Err(at_line(
                "the value begins with a curly quote: put it in straight ones (\")",
            ));
        }
        variables.push((name, unquote(value.trim()).into()));
    }
    Ok(variables)
}

/// Strips the quotes and any trailing comment from a value in an env file, as Compose does. Unlike
/// Compose, it does not interpret `$` and `\`.
fn unquote(value: &str) -> &str {
    for quote in ['"', '\''] {
        if let Some(rest) = value.strip_prefix(quote)
            && let Some((inside, after)) = rest.rsplit_once(quote)
            && (after.is_empty() || after.trim_start().starts_with('#'))
        {
            return inside;
        }
    }
    match value.split_once(" #") {
        Some((before_comment, _)) => before_comment.trim_end(),
        None => value,
    }
}

/// Reads `KEY=VALUE`, or a `KEY` whose value is taken from the environment of queuepace.
pub(super) fn parse_env_variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=').map(|(name, value)| (name.trim(), value)) {
        Some((name, value)) if !name.is_empty() && !name.contains(char::is_whitespace) => {
            Ok((name.into(), value.into()))
        }
        _ => match std::env::var(text) {
            Ok(value) => Ok((text.into(), value)),
            Err(_) => Err("expected KEY=VALUE, or the name of a variable that is set"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_that_is_out_of_range_or_repeated_is_rejected_at_its_key() {
        for weight in [0, 4, 1001] {
            let text = format!("image = 'w'\nsizes = [{{ weight = 4 }}, {{ weight = {weight} }}]");
            let keys: DockerKeys = toml::from_str(&text).unwrap();
            assert_eq!(keys.check(Path::new("")).unwrap_err().path, ["sizes", "1", "weight"]);
        }
    }
}
