//! Images of the programs as they are built now, under names that belong to this checkout.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{ROOT, output, tool};

pub const BINARY: &str = env!("CARGO_BIN_EXE_queuepace");

/// Runs `worker` by default. It also has `producer` and a shell, for workers that misbehave.
pub fn worker() -> &'static str {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let examples = ["worker", "producer", "test-relay", "test-awkward"].map(example);
        let shell = ["sh", "cat", "dd", "env", "ls", "sleep", "touch"].map(PathBuf::from);
        pack("examples", &["--stage", "examples"], &[&examples[..], &shell].concat())
    });
    &IMAGE
}

/// Has the entry point and environment that the Dockerfile gives it.
pub fn queuepace() -> &'static str {
    static IMAGE: LazyLock<String> =
        LazyLock::new(|| pack("queuepace", &["--stage", "queuepace"], &[BINARY.into()]));
    &IMAGE
}

/// The sandbox image for Kubernetes, which only sleeps to hold a pod's namespaces.
pub fn pause() -> String {
    pack("pause", &["--change", r#"CMD ["/usr/local/bin/sleep", "infinity"]"#], &["sleep".into()])
}

/// Has `python3` with Celery, Dramatiq and pika, and `bash`.
pub fn python() -> &'static str {
    static IMAGE: LazyLock<String> = LazyLock::new(|| {
        let tools = format!("{ROOT}/target/tools");
        let (python, tree) = (tool("python3"), format!("{tools}/python-image"));
        // The image is packed anew whenever the tools are.
        let stamp = std::fs::read_to_string(format!("{tools}/stamp")).unwrap();
        let settings = format!("ENV PYTHONHOME=/usr/local TOOLS={:?}", stamp.trim());
        pack(
            "python",
            &["--tree", &tree, "--change", &settings],
            &[python, "bash".into(), "sleep".into()],
        )
    });
    &IMAGE
}

/// The path of an example's program. Cargo does not build those for `--test` or `--bench`.
pub fn example(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(ROOT).args(["build", "--examples"]);
        if !cfg!(debug_assertions) {
            cargo.arg("--release");
        }
        // Some build scripts would run again if they saw what Cargo sets for a test.
        for (name, _) in std::env::vars() {
            if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(name);
            }
        }
        output(&mut cargo);
        Path::new(BINARY).with_file_name("examples")
    });
    FOLDER.join(name)
}

fn pack(name: &str, options: &[&str], programs: &[PathBuf]) -> String {
    let mut checkout = DefaultHasher::new();
    BINARY.hash(&mut checkout);
    let tag = format!("queuepace-test-{name}:{:08x}", checkout.finish() as u32);
    let script = Path::new(ROOT).join("scripts/pack-image");
    output(Command::new(script).arg(&tag).args(options).args(programs));
    tag
}
