//! Finds the process in a container that can act on the stop signal, and the way to reach it.

use std::path::Path;

use super::{api::ContainerProcess, client::DockerClient, signal::stop_signal};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "zsh", "ksh"];
/// These forward the stop signal to their child.
const INIT_PROGRAMS: [&str; 5] = ["docker-init", "tini", "tini-static", "dumb-init", "catatonit"];
const SIGINT: u8 = 2;
const SIGILL: u8 = 4;
/// [`SIGNAL_CHILDREN`] reads only this many bits of a signal mask, as shells have signed integers.
const MAX_SCRIPT_SIGNAL: u8 = 31;

/// Sends signal `$1` to each process that is `$2` levels below PID 1 and has a handler for it. The
/// engine shows only the host's process ids, so the script has to find the processes itself. It
/// uses no program but the shell.
const SIGNAL_CHILDREN: &str = r#"
signal=$1 depth=$2 parents=' 1 '
while [ "$depth" -gt 0 ]; do
    depth=$((depth - 1)) children=' '
    for status in /proc/[0-9]*/status; do
        pid= parent= blocked= caught=
        while read -r key value rest; do
            case $key in
                Pid:) pid=$value ;;
                PPid:) parent=$value ;;
                SigBlk:) blocked=${value#????????} ;;
                SigCgt:) caught=${value#????????} ;;
            esac
        done <"$status"
        case $parents in *" $parent "*) ;; *) continue ;; esac
        children="$children$pid "
        if [ "$depth" = 0 ] && [ $(((0x$blocked | 0x$caught) >> (signal - 1) & 1)) = 1 ]; then
            kill -"$signal" "$pid"
        fi
    done
    parents=$children
done
"#;

/// What `docker stop` would do to a container's worker, and what to do in its place.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum SignalRoute {
    /// The engine does not list the container's processes.
    #[default]
    Unknown,
    /// The signal reaches a process that has a handler for it.
    Direct,
    /// A shell keeps the signal from its child, which has a handler for it.
    BehindShell(ShellRoute),
    /// The signal would have no effect, because PID 1 has no handler for it.
    Discarded,
    /// The signal would end the worker at once, because it reaches a process without a handler.
    Fatal,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShellRoute {
    /// The command that signals the shell's child, to be run in the container.
    pub command: Vec<String>,
    /// The stop signal would end the shell, and the container with it.
    pub shell_dies_on_signal: bool,
}

impl SignalRoute {
    /// Looks at a running container's processes. The engine's host needs `ps` for that.
    pub async fn probe(client: &DockerClient, id: &str) -> Self {
        match tokio::join!(client.inspect(id), client.processes(id)) {
            (Ok(Some(details)), Ok(processes)) => {
                let main_pid = details.state.and_then(|state| state.pid).unwrap_or_default();
                Self::of(&processes, main_pid, stop_signal(details.config.as_ref()))
            }
            _ => Self::Unknown,
        }
    }

    pub fn reaches_handler(&self) -> bool {
        matches!(self, Self::Direct | Self::BehindShell(_))
    }

    fn of(processes: &[ContainerProcess], main_pid: i64, signal: u8) -> Self {
        let Some(main) = processes.iter().find(|process| process.pid == main_pid) else {
            return Self::Unknown;
        };
        let has_init = INIT_PROGRAMS.contains(&program_name(main));
        let recipient = if has_init { children(processes, main).next() } else { Some(main) };
        let Some(recipient) = recipient else { return Self::Discarded };
        if handles(recipient, signal) {
            return Self::Direct;
        }

        // The kernel spares only PID 1 a signal that it has no handler for.
        let is_fatal = has_init || has_exit_trap(recipient);
        match depth_of_handler(processes, recipient, signal) {
            Some(depth) if signal <= MAX_SCRIPT_SIGNAL => {
                let depth = depth + u32::from(has_init);
                let shell = recipient.program.clone();
                let arguments = ["-c", SIGNAL_CHILDREN, "queuepace"].map(String::from);
                let numbers = [signal.to_string(), depth.to_string()];
                let command = [shell].into_iter().chain(arguments).chain(numbers).collect();
                Self::BehindShell(ShellRoute { command, shell_dies_on_signal: is_fatal })
            }
            _ if is_fatal => Self::Fatal,
            _ => Self::Discarded,
        }
    }
}

/// How many levels below `shell` the nearest process with a handler is, with only shells between.
fn depth_of_handler(
    processes: &[ContainerProcess],
    shell: &ContainerProcess,
    signal: u8,
) -> Option<u32> {
    if !is_shell(shell) {
        return None;
    }
    if children(processes, shell).any(|child| handles(child, signal)) {
        return Some(1);
    }
    let depths =
        children(processes, shell).filter_map(|child| depth_of_handler(processes, child, signal));
    depths.min().map(|depth| depth + 1)
}

fn children<'a>(
    processes: &'a [ContainerProcess],
    parent: &ContainerProcess,
) -> impl Iterator<Item = &'a ContainerProcess> {
    processes.iter().filter(|process| process.parent_pid == parent.pid)
}

fn handles(process: &ContainerProcess, signal: u8) -> bool {
    if is_shell(process) {
        // A shell catches SIGINT whenever it waits for a child, even without a trap.
        return has_bit(process.caught_signals, signal)
            && signal != SIGINT
            && !has_exit_trap(process);
    }
    // A program that blocks the signal reads it with `sigwait` or `signalfd`.
    has_bit(process.caught_signals | process.blocked_signals, signal)
}

/// With `trap … EXIT`, bash catches every fatal signal, only to run the trap and then exit.
fn has_exit_trap(process: &ContainerProcess) -> bool {
    is_shell(process) && has_bit(process.caught_signals, SIGILL)
}

fn has_bit(mask: u64, signal: u8) -> bool {
    let bit = u32::from(signal).checked_sub(1).and_then(|index| 1_u64.checked_shl(index));
    bit.is_some_and(|bit| mask & bit != 0)
}

fn is_shell(process: &ContainerProcess) -> bool {
    SHELLS.contains(&program_name(process))
}

fn program_name(process: &ContainerProcess) -> &str {
    Path::new(&process.program).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::{super::signal::SIGTERM, *};

    const NO_HANDLER: u64 = 0x2;
    const HANDLER: u64 = 0x4002;
    /// What bash 5 catches while it waits for a child, without a trap and with one for `EXIT`.
    const BASH: u64 = 0x10002;
    const BASH_WITH_EXIT_TRAP: u64 = 0x4b81_7efb;

    /// Each process is the child of the one before it.
    fn route(chain: &[(&str, u64)]) -> String {
        let processes: Vec<_> = (100..)
            .zip(chain)
            .map(|(pid, &(program, caught_signals))| ContainerProcess {
                pid,
                parent_pid: pid - 1,
                program: program.into(),
                caught_signals,
                blocked_signals: 0,
            })
            .collect();
        match SignalRoute::of(&processes, 100, SIGTERM) {
            SignalRoute::BehindShell(ShellRoute { command, shell_dies_on_signal }) => {
                format!("{} depth {} dies {shell_dies_on_signal}", command[0], command[5])
            }
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn the_signal_goes_to_the_topmost_process_with_a_handler() {
        let init = ("/sbin/docker-init", 0);
        for (chain, expected) in [
            (&[("worker", HANDLER)][..], "Direct"),
            (&[("python", NO_HANDLER), ("python", HANDLER)], "Discarded"),
            (&[init, ("worker", HANDLER)], "Direct"),
            (&[init, ("python", NO_HANDLER)], "Fatal"),
            (&[("/bin/bash", BASH | HANDLER), ("worker", HANDLER)], "Direct"),
            (&[("/bin/bash", BASH), ("python", NO_HANDLER)], "Discarded"),
            (
                &[("/bin/bash", BASH), ("celery", HANDLER), ("celery", HANDLER)],
                "/bin/bash depth 1 dies false",
            ),
            (&[("sh", BASH), ("bash", BASH), ("worker", HANDLER)], "sh depth 2 dies false"),
            (&[init, ("sh", BASH), ("worker", HANDLER)], "sh depth 2 dies true"),
            (&[("bash", BASH_WITH_EXIT_TRAP), ("worker", HANDLER)], "bash depth 1 dies true"),
            (&[("bash", BASH_WITH_EXIT_TRAP), ("python", NO_HANDLER)], "Fatal"),
            (&[], "Unknown"),
        ] {
            assert_eq!(route(chain), expected, "{chain:?}");
        }
    }
}
