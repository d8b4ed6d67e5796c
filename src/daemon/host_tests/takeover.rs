//! The lead passes to another host, and the workers follow.

use super::{HostFault, TwoHosts};

/// Restarts the leader, and returns as the standby has taken over.
async fn after_restart_of_the_leader(max: u32) -> TwoHosts {
    let mut hosts = TwoHosts::with_standby(max).await;
    hosts.kill(0);
    hosts.run(30).await;
    assert_eq!((hosts.leader(), hosts.workers()), (Some(1), [3, 0]));
    hosts.start(0).await;
    hosts
}

#[tokio::test(start_paused = true)]
async fn the_old_host_drains_its_workers_as_those_of_the_new_leader_come_up() {
    let mut hosts = after_restart_of_the_leader(10).await;
    hosts.run(20).await;
    assert_eq!((hosts.workers(), hosts.fewest_consumers), ([0, 3], 3));
    assert_eq!(hosts.warnings(1).await, "");
}

#[tokio::test(start_paused = true)]
async fn at_max_the_workers_move_one_at_a_time() {
    let mut hosts = after_restart_of_the_leader(3).await;
    assert_eq!(hosts.status(1).await.pools[0].containers.len(), 3);
    hosts.run(30).await;
    assert_eq!((hosts.workers(), hosts.most_workers, hosts.fewest_consumers), ([0, 3], 3, 2));
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_has_just_started_does_not_take_the_leader_s_workers_for_external() {
    let mut hosts = TwoHosts::new(10);
    hosts.start(0).await;
    hosts.run(20).await;
    hosts.start(1).await;
    hosts.run(2).await;
    hosts.kill(0);
    hosts.hold(1, Some(4)).await;
    hosts.run(8).await;

    assert_eq!(hosts.workers(), [3, 1]);
    assert_eq!(hosts.world().hosts[1].subscribed_workers, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_scale_in_reaches_the_workers_on_the_old_host() {
    let mut hosts = after_restart_of_the_leader(3).await;
    hosts.hold(1, Some(0)).await;
    hosts.run(8).await;
    assert_eq!(hosts.workers(), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn the_workers_of_a_host_without_a_daemon_count_until_they_are_gone() {
    let mut hosts = TwoHosts::with_standby(3).await;
    hosts.kill(0);
    hosts.run(600).await;
    assert_eq!(hosts.workers(), [3, 0]);
    assert!(hosts.warnings(1).await.contains("workers on another host count towards max"));

    hosts.world().hosts[0].workers.clear();
    hosts.run(2).await;
    assert_eq!(hosts.workers(), [0, 3]);
    assert!(!hosts.warnings(1).await.contains("another host"));
}

#[tokio::test(start_paused = true)]
async fn the_workers_of_a_host_that_dies_are_replaced_within_seconds() {
    let mut hosts = TwoHosts::with_standby(3).await;
    hosts.kill(0);
    hosts.world().hosts[0].workers.clear();
    hosts.run(5).await;
    assert_eq!(hosts.workers(), [0, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_standby_stops_obeying_when_the_leader_falls_silent() {
    let mut hosts = after_restart_of_the_leader(3).await;
    hosts.set_fault(0, HostFault::EngineUnreachable);
    hosts.hold(1, Some(0)).await;
    hosts.run(1).await;
    let consumers = hosts.world().consumers();
    assert!(consumers >= 2);
    hosts.set_fault(1, HostFault::Muted);
    hosts.run(3).await;

    hosts.set_fault(0, None);
    hosts.run(60).await;
    assert_eq!(hosts.workers(), [consumers, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_on_either_instance_stops_the_migration() {
    for paused_on in [0, 1] {
        let mut hosts = after_restart_of_the_leader(10).await;
        hosts.hold(paused_on, None).await;
        // The leader does not hear of a pause on the standby.
        hosts.set_fault(0, HostFault::Muted);
        hosts.run(60).await;
        assert_eq!(hosts.workers()[0], 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_cannot_act_gives_way_once_to_a_standby_that_can() {
    use HostFault::*;
    for fault in [EngineUnreachable, EngineRejectsStarts, ReconcilerHangs, ReconcilerPanics] {
        let mut hosts = TwoHosts::with_standby(3).await;
        hosts.set_fault(0, fault);
        hosts.world().hosts[0].workers.clear();
        hosts.run(20).await;
        assert_eq!((hosts.leader(), hosts.workers()), (Some(1), [0, 3]), "{fault:?}");

        hosts.set_fault(0, None);
        hosts.run(120).await;
        assert_eq!(hosts.world().times_lock_was_taken, 2, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_lead_does_not_flap_while_no_instance_can_act() {
    // A standby finds out that its starts are rejected only by leading.
    for (fault, handovers) in
        [(HostFault::EngineUnreachable, 0), (HostFault::EngineRejectsStarts, 1)]
    {
        let mut hosts = TwoHosts::with_standby(3).await;
        hosts.set_fault(0, fault);
        hosts.world().hosts[0].workers.clear();
        hosts.run(5).await;
        hosts.set_fault(1, fault);
        hosts.run(900).await;
        assert_eq!(hosts.world().times_lock_was_taken, 1 + handovers, "{fault:?}");

        hosts.set_fault(1, None);
        hosts.run(20).await;
        assert_eq!((hosts.leader(), hosts.workers()), (Some(1), [0, 3]), "{fault:?}");
    }
}
