//! Signal numbers on Linux.

use bollard::models::ContainerConfig;

pub const SIGKILL: u8 = 9;
pub const SIGTERM: u8 = 15;
pub const SIGCONT: u8 = 18;
const SIGRTMIN: u8 = 34;
const SIGRTMAX: u8 = 64;
/// The names of the signals 1 to 31.
const STANDARD_SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM \
    TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// The number of the signal that `docker stop` sends to a container.
pub fn stop_signal(config: Option<&ContainerConfig>) -> u8 {
    let name = config.and_then(|config| config.stop_signal.as_deref());
    name.and_then(parse_signal).unwrap_or(SIGTERM)
}

/// Accepts a number, or a name such as `SIGQUIT`, `usr2` or `SIGRTMIN+3`.
fn parse_signal(name: &str) -> Option<u8> {
    let name = name.to_uppercase();
    let name = name.trim_start_matches("SIG");
    if let Some(index) = STANDARD_SIGNALS.split(' ').position(|known| known == name) {
        return u8::try_from(index + 1).ok();
    }
    for (prefix, base) in [("RTMIN", SIGRTMIN), ("RTMAX", SIGRTMAX)] {
        if let Some(offset) = name.strip_prefix(prefix) {
            return base.checked_add_signed(offset.parse().unwrap_or(0));
        }
    }
    name.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_signal_is_known_by_any_of_its_names() {
        let names = ["", "SIGQUIT", "usr2", "SIGPWR", "9", "SIGRTMIN+3", "RTMAX-1", "SIGRTMIN"];
        let numbers = names.map(|name| {
            stop_signal(Some(&ContainerConfig { stop_signal: Some(name.into()), ..<_>::default() }))
        });
        assert_eq!(numbers, [15, 3, 12, 30, 9, 37, 63, 34]);
    }
}
