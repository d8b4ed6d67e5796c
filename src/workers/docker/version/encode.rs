//! Hashes the settings that a container is created from.
//!
//! A worker whose version label differs from this hash is replaced, so **any change to the encoding
//! replaces every user's workers in an upgrade**. A new setting must add to the hash only when it
//! is set. The settings are encoded as a text like this one:
//!
//! ```text
//! (["run"], {"KEY": ***}, ["net"], [], Some(0.5), None, [Size { weight: 2, env: {}, cpus: None, memory: Some(64) }])
//! ```
//!
//! The values of environment variables are not in that text. They follow it in the hash.

use std::{collections::BTreeMap, ops::Range};

use itertools::Itertools;

use super::escaped_chars::is_escaped;
use crate::{
    config::{ImageSettings, Secret, WorkerSize},
    workers::docker::names::digest,
};

/// A number of this magnitude is written without an exponent, and so is zero.
const DECIMAL_RANGE: Range<f64> = 1e-4..1e16;

/// Changes with the image's id, and with any setting that a container is created from.
pub fn container_version(settings: &ImageSettings, image_id: &str) -> String {
    let encoded = encode_settings(settings);
    let size_values = settings.sizes.iter().flat_map(|size| size.env.values());
    let env_values = settings.env.values().chain(size_values).map(Secret::expose);
    digest([image_id, &encoded].into_iter().chain(env_values))
}

fn encode_settings(settings: &ImageSettings) -> String {
    // Every field is named, so that a new setting cannot be forgotten here.
    let ImageSettings { image: _, command, env, networks, mounts, cpus, memory, sizes } = settings;
    let fields = [
        encode_strings(command),
        encode_env_keys(env),
        encode_strings(networks),
        encode_strings(mounts),
        encode_option(cpus.map(encode_float)),
        encode_option(memory.map(|bytes| bytes.to_string())),
        format!("[{}]", sizes.iter().map(encode_size).join(", ")),
    ];
    format!("({})", fields.join(", "))
}

fn encode_size(size: &WorkerSize) -> String {
    let WorkerSize { weight, env, cpus, memory } = size;
    format!(
        "Size {{ weight: {}, env: {}, cpus: {}, memory: {} }}",
        weight,
        encode_env_keys(env),
        encode_option(cpus.map(encode_float)),
        encode_option(memory.map(|bytes| bytes.to_string())),
    )
}

fn encode_env_keys(env: &BTreeMap<String, Secret>) -> String {
    let entries = env.keys().map(|key| format!("{}: ***", encode_string(key))).join(", ");
    format!("{{{entries}}}")
}

fn encode_strings(strings: &[String]) -> String {
    format!("[{}]", strings.iter().map(|string| encode_string(string)).join(", "))
}

fn encode_option(encoded: Option<String>) -> String {
    match encoded {
        Some(value) => format!("Some({value})"),
        None => "None".into(),
    }
}

fn encode_float(number: f64) -> String {
    if number != 0.0 && !DECIMAL_RANGE.contains(&number.abs()) {
        format!("{number:e}")
    } else if number.fract() == 0.0 {
        format!("{number}.0")
    } else {
        number.to_string()
    }
}

fn encode_string(string: &str) -> String {
    let mut encoded = String::from('"');
    for c in string.chars() {
        match c {
            '\0' => encoded.push_str(r"\0"),
            '\t' => encoded.push_str(r"\t"),
            '\n' => encoded.push_str(r"\n"),
            '\r' => encoded.push_str(r"\r"),
            '"' => encoded.push_str(r#"\""#),
            '\\' => encoded.push_str(r"\\"),
            _ if is_escaped(c) => encoded.push_str(&format!(r"\u{{{:x}}}", u32::from(c))),
            _ => encoded.push(c),
        }
    }
    encoded.push('"');
    encoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_encoding() {
        let encoded = [0.0, 0.00009, 0.0001, 0.1, 2.0, 1e15, 1.5e16].map(encode_float);
        assert_eq!(
            encoded,
            ["0.0", "9e-5", "0.0001", "0.1", "2.0", "1000000000000000.0", "1.5e16"]
        );
    }

    /// The digest is that of the text which 0.1 wrote for the same string.
    #[test]
    fn every_character_keeps_its_encoding() {
        let all: String = ('\0'..=char::MAX).collect();
        assert_eq!(digest([encode_string(&all).as_str()]), "bff9b10e61968c74");
    }
}
