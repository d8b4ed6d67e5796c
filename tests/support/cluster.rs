//! Real clusters on the broker's network. Each node is a container that runs `scripts/cluster-node`,
//! so it is removed like any other container. Run `scripts/cluster-setup` once first.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use itertools::Itertools;
use serde_json::Value;

use super::{Container, Outcome, Queue, ROOT, Rig, docker, eventually, images, output};

/// A file of `examples/`, changed so that its workers write their record where `queue` reads it.
pub fn example(path: &str, queue: &Queue) -> String {
    let text = fs::read_to_string(Path::new(ROOT).join("examples").join(path)).unwrap();
    text.replace(" records", &format!(" record of {}", queue.name))
}

fn tools() -> PathBuf {
    let tools = Path::new(ROOT).join("target/clusters");
    assert!(
        tools.join("stamp").exists(),
        "the clusters' programs are missing: run scripts/cluster-setup"
    );
    tools
}

/// Starts a node, which is removed with `rig` and shares its folder.
fn node(rig: &Rig, name: &str, options: &[&str], arguments: &[&str]) -> Container {
    let mut run = Command::new("docker");
    run.args(["run", "--detach", "--cgroupns=private", "--hostname", name]);
    // What it takes to run containers of its own.
    run.args(
        ["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "DAC_READ_SEARCH"]
            .map(|it| format!("--cap-add={it}")),
    );
    run.args(
        ["seccomp", "apparmor", "systempaths"].map(|it| format!("--security-opt={it}=unconfined")),
    );
    run.args(["--network", &rig.broker.network, "--label", &rig.labels()[0]]);
    run.args(["--tmpfs=/run:exec", "--volume=/var/lib", "--env=PATH=/usr/sbin:/usr/bin"])
        .args(options);
    for folder in ["/usr", "/bin", "/lib", "/lib64", "/sbin", "/etc/alternatives"] {
        run.arg(format!("--volume={folder}:{folder}:ro"));
    }
    run.arg(format!("--volume={ROOT}/scripts/cluster-node:/node:ro"));
    run.arg(format!("--volume={}:/tools:ro", tools().display()));
    run.arg(format!("--volume={}:/shared", rig.folder().display()));
    Container(output(run.args([images::worker(), "/node"]).args(arguments)))
}

fn wait_on(node: &Container, what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || {
        assert!(node.inspect()["State"]["Running"] == true, "a node has ended:\n{}", node.logs());
        condition()
    });
}

/// Pipes images into a command on the node.
fn load(node: &Container, images: &[&str], command: &str) {
    let mut save = Command::new("docker");
    let mut save = save.arg("save").args(images).stdout(Stdio::piped()).spawn().unwrap();
    let mut exec = Command::new("docker");
    exec.args(["exec", "--interactive", &node.0]).args(command.split(' '));
    output(exec.stdin(save.stdout.take().unwrap()));
    assert!(save.wait().unwrap().success());
}

fn words(line: &str) -> Vec<String> {
    shell_words::split(line).unwrap()
}

/// A manager, which is node 0, and two workers.
pub struct Swarm {
    nodes: [Container; 3],
    rig: Rig,
}

impl Swarm {
    pub fn start() -> Self {
        let rig = Rig::new();
        let group = rig.folder().metadata().unwrap().gid().to_string();
        let nodes =
            [0, 1, 2].map(|index| node(&rig, &format!("node{index}"), &[], &["docker", &group]));
        let swarm = Self { nodes, rig };
        for (index, node) in swarm.nodes.iter().enumerate() {
            let answers = || Outcome::of(&mut swarm.command(index, "info")).code == Some(0);
            wait_on(node, "the node's engine answers", answers);
            let own = (index == 0).then(images::queuepace);
            load(node, &Vec::from_iter(own.into_iter().chain([images::worker()])), "docker load");
        }
        let manager = swarm.nodes[0].address();
        swarm.docker(&format!("swarm init --advertise-addr {manager}"));
        let join =
            format!("swarm join --token {} {manager}", swarm.docker("swarm join-token -q worker"));
        (1..3).for_each(|index| drop(output(&mut swarm.command(index, &join))));
        swarm
    }

    /// A node's `DOCKER_HOST`.
    pub fn host(&self, node: usize) -> String {
        format!("unix://{}/node{node}.sock", self.rig.folder().display())
    }

    /// A Docker command for a node, split as a shell does.
    pub fn command(&self, node: usize, line: &str) -> Command {
        let mut command = Command::new("docker");
        command.env("DOCKER_HOST", self.host(node)).args(words(line));
        command
    }

    /// Runs a Docker command on the manager, which must succeed. The command is tried once more if
    /// queuepace has updated the service at the same time.
    #[track_caller]
    pub fn docker(&self, line: &str) -> String {
        succeed(&mut self.command(0, line))
    }

    /// Deploys a stack with the name of the rig's project.
    pub fn deploy(&self, rig: &Rig, yaml: &str) {
        let file = rig.write("stack.yml", yaml);
        let line =
            format!("stack deploy --resolve-image never -c {} {}", file.display(), rig.project);
        let mut deploy = self.command(0, &line);
        // The broker notices a lost node only by its heartbeats.
        deploy.env("BROKER_URL", format!("{}?heartbeat=10", rig.url()));
        succeed(
            deploy
                .env("QUEUEPACE_IMAGE", images::queuepace())
                .env("WORKER_IMAGE", images::worker()),
        );
    }

    pub fn replicas(&self, service: &str) -> u32 {
        let format = "{{.Spec.Mode.Replicated.Replicas}}";
        self.docker(&format!("service inspect --format {format} {service}")).parse().unwrap()
    }

    /// The ids of a service's containers that run on a node.
    pub fn containers(&self, node: usize, service: &str) -> Vec<String> {
        let line = format!("ps --quiet --filter label=com.docker.swarm.service.name={service}");
        output(&mut self.command(node, &line)).lines().map(Into::into).collect()
    }

    /// The ids of a service's containers that run on any node, in a stable order.
    pub fn all_containers(&self, service: &str) -> Vec<String> {
        (0..3).flat_map(|node| self.containers(node, service)).sorted().collect()
    }

    /// Kills a node as a power cut would, so that it closes no connection.
    pub fn lose(&self, node: usize) {
        docker(&["network", "disconnect", &self.rig.broker.network, &self.nodes[node].0]);
        docker(&["kill", &self.nodes[node].0]);
    }
}

/// If the test has failed, the tasks and the log of a queuepace in the swarm are printed.
impl Drop for Swarm {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let show = "docker service ps $(docker service ls -q); docker logs $(docker ps -qf name=queuepace)";
            let mut shell = Command::new("sh");
            eprintln!(
                "{}",
                Outcome::of(shell.args(["-c", show]).env("DOCKER_HOST", self.host(0))).text()
            );
        }
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    match Outcome::of(command) {
        Outcome { code: Some(0), stdout, .. } => stdout.trim().into(),
        outcome if outcome.stderr.contains("out of sequence") => output(command),
        outcome => panic!("{command:?} failed: {}", outcome.stderr),
    }
}

/// One node, whose pods have addresses on the broker's network. Only one cluster can run at a time.
pub struct Kubernetes {
    node: Container,
    rig: Rig,
}

impl Kubernetes {
    pub fn start() -> Self {
        let (rig, pause) = (Rig::new(), images::pause());
        let node = node(&rig, "node", &[&format!("--env=PAUSE_IMAGE={pause}")], &["kubernetes"]);
        let cluster = Self { node, rig };
        wait_on(&cluster.node, "the API server is up", || cluster.kubeconfig().exists());
        let images = [&pause, images::worker(), images::queuepace()];
        load(&cluster.node, &images, "ctr --namespace k8s.io images import -");
        let nodes = || output(&mut cluster.command("get nodes"));
        wait_on(&cluster.node, "the node is ready", || nodes().contains(" Ready "));
        cluster
    }

    /// Creates a namespace with the name of the rig's project, the broker's Secret, and the example's
    /// account and Role. `KUBECONFIG` in the rig's folder has that account's token.
    pub fn namespace<'a>(&'a self, rig: &'a Rig) -> Namespace<'a> {
        let namespace = Namespace { cluster: self, rig };
        namespace.kubectl(&format!("create namespace {}", rig.project));
        namespace
            .kubectl(&format!("create secret generic broker --from-literal url={}", rig.url()));
        let example = fs::read_to_string(format!("{ROOT}/examples/kubernetes/queuepace.yaml"));
        namespace.apply(example.unwrap().rsplit_once("---").unwrap().0);
        namespace.log_in(&namespace.kubectl("create token queuepace"));
        namespace
    }

    /// The process ids on the host of the programs with this name in the cluster.
    pub fn processes(&self, name: &str) -> Vec<u32> {
        let own = self.node.inspect()["State"]["Pid"].to_string();
        let read = |pid: &str, file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
        let parent = |pid: &String| {
            Some(read(pid, "stat")?.rsplit_once(") ")?.1.split(' ').nth(1)?.to_owned())
        };
        let all =
            fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().into_string().ok());
        all.filter(|pid| read(pid, "comm").is_some_and(|comm| comm.trim() == name))
            .filter(|pid| std::iter::successors(parent(pid), parent).contains(&own))
            .filter_map(|pid| pid.parse().ok())
            .collect()
    }

    fn kubeconfig(&self) -> PathBuf {
        self.rig.folder().join("kubeconfig")
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(tools().join("bin/kubectl"));
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.rig.folder().join("cache"));
        command.env("NO_PROXY", "*").args(words(line));
        command
    }
}

/// If the test has failed when this is dropped, its pods and events are printed.
pub struct Namespace<'a> {
    cluster: &'a Kubernetes,
    rig: &'a Rig,
}

impl Namespace<'_> {
    /// A command of the cluster's administrator, split as a shell does.
    pub fn command(&self, line: &str) -> Command {
        self.cluster.command(&format!("--namespace {} {line}", self.rig.project))
    }

    /// Runs a `kubectl` command that must succeed.
    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        output(&mut self.command(line))
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        self.kubectl(&format!(
            "apply --filename {}",
            self.rig.write("applied.yaml", yaml).display()
        ));
    }

    /// Applies `examples/kubernetes` with the images of this checkout, and waits for queuepace.
    pub fn apply_example(&self, queue: &Queue) {
        for file in ["kustomization.yaml", "queuepace.yaml", "worker.yaml"] {
            let mut text = example(&format!("kubernetes/{file}"), queue);
            for (name, image) in
                [("queuepace", images::queuepace()), ("queuepace-examples", images::worker())]
            {
                let (image, tag) = image.split_once(':').unwrap();
                let theirs = format!("registry.example.com/{name}, newTag: \"0.1\"");
                text = text.replace(&theirs, &format!("{image}, newTag: \"{tag}\""));
            }
            self.rig.write(file, &text);
        }
        self.kubectl(&format!("apply --kustomize {}", self.rig.folder().display()));
        self.kubectl("rollout status deployment/queuepace --timeout 150s");
    }

    /// Writes the kubeconfig that [`queuepace`](Self::queuepace) uses.
    pub fn log_in(&self, token: &str) {
        let mut config: Value =
            serde_json::from_str(&self.kubectl("config view --raw -o json")).unwrap();
        config["users"][0]["user"]["token"] = token.into();
        config["contexts"][0]["context"]["namespace"] = self.rig.project.as_str().into();
        self.rig.write("KUBECONFIG", &config.to_string());
    }

    /// `queuepace SUBCOMMAND` outside the cluster, with no Docker engine.
    pub fn queuepace(&self, subcommand: &str) -> Command {
        let mut command = self.rig.command(subcommand);
        command.env("KUBECONFIG", self.rig.folder().join("KUBECONFIG")).env("NO_PROXY", "*");
        command.env("DOCKER_HOST", format!("unix://{}/none", self.rig.folder().display()));
        command
    }

    /// The replica count of a workload such as `deployment/worker`.
    pub fn replicas(&self, workload: &str) -> u32 {
        self.kubectl(&format!("get {workload} -o jsonpath={{.spec.replicas}}")).parse().unwrap()
    }

    /// The names of the pods with this `app` label that run, draining ones included.
    pub fn pods(&self, app: &str) -> Vec<String> {
        let line = format!("get pods -l app={app} --field-selector status.phase=Running -o name");
        self.kubectl(&line).lines().map(|name| name.replace("pod/", "")).collect()
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for line in ["get pods,events", "logs --tail 50 --prefix -l app=queuepace"] {
                eprintln!("{}", Outcome::of(&mut self.command(line)).text());
            }
        }
    }
}
