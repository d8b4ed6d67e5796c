//! A rig's Compose project.

use std::path::PathBuf;
use std::process::Command;

use super::{Container, Outcome, Rig, output, tool};

/// If the test has failed when this is dropped, the log of the `queuepace` service is printed.
pub struct Compose<'a> {
    rig: &'a Rig,
    program: PathBuf,
}

impl Rig {
    /// Writes `docker-compose.yml`, for Compose `v1` or `v5`.
    pub fn compose(&self, version: &str, yaml: &str) -> Compose<'_> {
        self.write("docker-compose.yml", yaml);
        Compose { rig: self, program: tool(&format!("compose-{version}")) }
    }
}

impl Compose<'_> {
    /// Runs a Compose command, split as a shell does, that must succeed.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        output(&mut self.command(arguments))
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(self.rig.folder()).args(["--project-name", &self.rig.project]);
        // Empty, so that Docker picks a free port.
        command.env("DASHBOARD_PORT", "");
        command.args(shell_words::split(arguments).unwrap());
        command
    }

    /// The running containers of a service.
    pub fn running(&self, service: &str) -> Vec<Container> {
        let project = format!("label=com.docker.compose.project={}", self.rig.project);
        Container::running(&[&project, &format!("label=com.docker.compose.service={service}")])
    }
}

impl Drop for Compose<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", Outcome::of(&mut self.command("logs --no-color queuepace")).stdout);
        }
    }
}
