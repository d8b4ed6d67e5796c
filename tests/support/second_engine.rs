//! A Docker engine of its own, as if on another host. It needs root.

use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::{Outcome, Rig, docker, eventually, images, output};

/// It has the example worker's image. Its containers reach the broker on the network `host`.
pub struct SecondEngine {
    /// A value for `DOCKER_HOST`.
    pub address: String,
    process: Child,
    _folder: TempDir,
}

impl SecondEngine {
    pub fn start(rig: &Rig) -> Self {
        // The engine runs in the network namespace of this container, on the broker's network.
        let [label, ..] = rig.labels();
        let run = ["run", "--detach", "--label", &label, "--network", &rig.broker.network];
        let holder = docker(&[&run[..], &[images::worker(), "sleep", "600"]].concat());
        let holder_pid = docker(&["inspect", "--format={{.State.Pid}}", &holder]);

        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().display();
        let address = format!("unix://{root}/sock");
        // With its own mounts and processes, nothing of it outlasts `unshare`.
        let script = format!(
            "mount -t tmpfs none /run; echo {{}} >{root}/daemon.json
             exec timeout 600 dockerd --config-file {root}/daemon.json --data-root {root}/data \
                 --bridge none --iptables=false -H {address}"
        );
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &holder_pid]);
        command.args(["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", &script]);
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut engine = Self { address, process, _folder: folder };
        eventually("the second engine is up", || {
            assert!(engine.process.try_wait().unwrap().is_none(), "dockerd ended: it needs root");
            Outcome::of(Command::new("docker").args(["-H", &engine.address, "info"])).code
                == Some(0)
        });
        let load = format!("docker save {} | docker -H {} load", images::worker(), engine.address);
        output(Command::new("sh").args(["-ec", &load]));
        engine
    }

    /// How many of its containers are running.
    pub fn running(&self) -> usize {
        docker(&["-H", &self.address, "ps", "--quiet"]).lines().count()
    }
}

impl Drop for SecondEngine {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
