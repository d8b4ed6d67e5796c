//! The scenarios that the live tests run with Compose v5, with Compose v1.

use crate::support::compose_service;

#[test]
fn at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart() {
    compose_service::at_zero_the_service_s_container_is_kept_and_woken_also_after_a_restart("v1");
}

#[test]
fn a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not() {
    compose_service::a_stopped_service_stays_so_until_it_is_started_and_a_crashed_one_does_not(
        "v1",
    );
}

#[test]
fn a_service_s_only_container_is_made_again_after_rm_but_not_after_down() {
    compose_service::a_service_s_only_container_is_made_again_after_rm_but_not_after_down("v1");
}

#[test]
fn down_leaves_the_service_at_the_count_it_had() {
    compose_service::down_leaves_the_service_at_the_count_it_had("v1");
}
