//! Where a pool's workers come from.

use std::{collections::BTreeMap, path::Path};

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Workload,
    file::CURLY_QUOTES,
    problem::{Problem, Within},
    values::{Parse, Secret, Strings, Text},
};
use crate::limits::{SMALL_FILE, read_text};

const HEAVIEST: u32 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Image(ImageSettings),
    Compose { service: String },
    Swarm { service: String },
    Kubernetes(Workload),
}

impl Target {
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
    /// Empty for the image's own.
    pub command: Vec<String>,
    pub env: BTreeMap<String, Secret>,
    pub networks: Vec<String>,
    /// `SOURCE:TARGET[:OPTIONS]`, where the source is a volume or an absolute path.
    pub mounts: Vec<String>,
    pub cpus: Option<f64>,
    /// In bytes.
    pub memory: Option<u64>,
    /// Empty if all workers are alike, with a weight of 1.
    pub sizes: Vec<Size>,
}

/// A size of worker. What it sets wins over the pool's own settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    /// How many units of capacity one such worker counts for. No two sizes have the same.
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
    memory: Option<Text<Memory>>,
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
    memory: Option<Text<Memory>>,
}

struct Memory(u64);

impl Parse for Memory {
    fn parse(text: &str) -> Result<Self, String> {
        // To Docker, `m`, `mb` and `mib` are all binary.
        let lower = text.to_lowercase().replace(char::is_whitespace, "");
        let size = format!("{}ib", lower.trim_end_matches(['i', 'b'])).parse::<ByteSize>();
        (size.map(|size| size.as_u64()).or(lower.parse()).ok())
            .filter(|bytes| *bytes >= 6 << 20)
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a size of 6m or more, such as 512m or 2g"))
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
        let mounts = Strings::list(self.mounts).into_iter().map(|text| mount(&text, folder));
        Ok(ImageSettings {
            image: self.image.trim().into(),
            command,
            env,
            networks: Strings::list(self.network),
            mounts: mounts.collect::<Result<_, _>>().within("mounts")?,
            cpus: self.cpus.map(|cpus| cpus.0),
            memory: self.memory.map(|Text(memory)| memory.0),
            sizes: check_sizes(self.sizes).within("sizes")?,
        })
    }
}

fn check_sizes(keys: Vec<SizeKeys>) -> Result<Vec<Size>, Problem> {
    let mut sizes: Vec<Size> = Vec::new();
    for (index, SizeKeys { weight: Text(weight), env, cpus, memory }) in
        keys.into_iter().enumerate()
    {
        if !(1..=HEAVIEST).contains(&weight) || sizes.iter().any(|size| size.weight == weight) {
            let remedy = format!("give each size a weight of its own, from 1 to {HEAVIEST}");
            return Err(Problem::at("weight", remedy)).within(index);
        }
        let (cpus, memory) = (cpus.map(|cpus| cpus.0), memory.map(|Text(memory)| memory.0));
        sizes.push(Size { weight, env, cpus, memory });
    }
    Ok(sizes)
}

fn mount(text: &str, folder: &Path) -> Result<String, Problem> {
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
        let wrong = |cause| Problem::new(format!("{}:{}: {cause}", path.display(), index + 1));
        let exported = line.strip_prefix("export").filter(|it| it.starts_with(char::is_whitespace));
        let (name, value) = variable(exported.unwrap_or(line)).map_err(wrong)?;
        if value.trim().starts_with(CURLY_QUOTES) {
            return Err(wrong("the value begins with a curly quote: put it in straight ones (\")"));
        }
        variables.push((name, unquote(value.trim()).into()));
    }
    Ok(variables)
}

/// The value of an env file's line as Compose reads it, but with `$` and `\` left alone.
fn unquote(value: &str) -> &str {
    let quoted = ['"', '\''].into_iter().find_map(|quote| {
        let (inside, after) = value.strip_prefix(quote)?.rsplit_once(quote)?;
        (after.is_empty() || after.trim_start().starts_with('#')).then_some(inside)
    });
    quoted.unwrap_or_else(|| value.split_once(" #").map_or(value, |(before, _)| before.trim_end()))
}

/// Reads `KEY=VALUE`, or a `KEY` whose value is in our own environment.
pub(super) fn variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=').map(|(name, value)| (name.trim(), value)) {
        Some((name, value)) if !name.is_empty() && !name.contains(char::is_whitespace) => {
            Ok((name.into(), value.into()))
        }
        _ => (std::env::var(text).map(|value| (text.into(), value)))
            .map_err(|_| "expected KEY=VALUE, or the name of a variable that is set"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_of_zero_or_one_that_is_taken_is_refused_at_its_place() {
        for weight in [0, 4, 1001] {
            let text = format!("image = 'w'\nsizes = [{{ weight = 4 }}, {{ weight = {weight} }}]");
            let keys: DockerKeys = toml::from_str(&text).unwrap();
            assert_eq!(keys.check(Path::new("")).unwrap_err().path, ["sizes", "1", "weight"]);
        }
    }
}
