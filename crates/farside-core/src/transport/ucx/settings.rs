//! What Farside changes in UCX's configuration. The changes apply to Farside's own context, and so not to an MPI library
//! that uses UCX too.

use crate::config::value_of;
use std::ffi::{CStr, CString};

/// Whether a transport would register the heap with a GPU's driver, which Farside's own GPU support does too.
pub fn is_for_gpus(transport: &str) -> bool {
    ["cuda", "gdr_", "rocm", "ze"].iter().any(|prefix| transport.starts_with(prefix))
}

/// The value for `UCX_TLS`, given the user's. Shared memory is Farside's own job, and so is left out by default.
fn transports(chosen: Option<&str>, for_gpus: &[&str]) -> String {
    let chosen = chosen.map(str::trim).filter(|&chosen| chosen != "all").unwrap_or("^sm");
    if chosen.starts_with('^') {
        return [&[chosen], for_gpus].concat().join(",");
    }
    chosen.split(',').filter(|name| !is_for_gpus(name)).collect::<Vec<_>>().join(",")
}

/// The settings for this minor version of UCX 1. If the job `is_loopback`, it uses TCP on that interface alone. It
/// uses none of the transports `for_gpus`.
pub fn settings(minor: u32, is_loopback: bool, for_gpus: &[&str]) -> Vec<(&'static CStr, CString)> {
    let chosen = value_of("UCX_TLS");
    let mut settings = match is_loopback {
        true => vec![(c"TLS", "tcp".into()), (c"NET_DEVICES", "lo".into())],
        false => {
            vec![(c"TLS", transports(chosen.as_ref().and_then(|chosen| chosen.to_str()), for_gpus))]
        }
    };
    // Farside has UCX report failed peers. From 1.16 on, UCX then uses a NIC for RMA only if that can invalidate keys,
    // which its rendezvous protocol needs. Farside sends nothing by rendezvous. From 1.20 on it is enough to say so,
    // and before that only UCX's older protocols leave RMA with the NIC.
    settings.push((c"RNDV_THRESH", "inf".into()));
    settings.extend((16..20).contains(&minor).then(|| (c"PROTO_ENABLE", "n".into())));
    // The get that confirms a put must pass through the same NIC as the put.
    settings.push((c"MAX_RMA_RAILS", "1".into()));
    // Otherwise UCX's cache of registrations unpins freed memory only when it next registers some.
    settings.push((c"RCACHE_MAX_UNRELEASED", "0".into()));
    // By default UCX makes a system call for each 8 KiB of a put over TCP. Old releases know only the short names, and new
    // ones only the long.
    let is_set = |name: &[u8]| name.starts_with(b"UCX_") && name.ends_with(b"X_SEG_SIZE");
    if !std::env::vars_os().any(|(name, _)| is_set(name.as_encoded_bytes())) {
        let names = [c"TX_SEG_SIZE", c"RX_SEG_SIZE", c"TCP_TX_SEG_SIZE", c"TCP_RX_SEG_SIZE"];
        settings.extend(names.map(|name| (name, "64k".into())));
    }
    settings
        .into_iter()
        .map(|(name, value)| (name, CString::new(value).expect("a variable has no NUL")))
        .collect()
}

#[test]
fn no_choice_of_transports_lets_ucx_register_memory_with_a_gpu() {
    for (chosen, expected) in [
        (Some("rc,cuda_copy,sm,gdr_copy,cuda"), "rc,sm"),
        (None, "^sm,cuda_copy"),
        (Some("all"), "^sm,cuda_copy"),
        (Some("^ud"), "^ud,cuda_copy"),
    ] {
        assert_eq!(transports(chosen, &["cuda_copy"]), expected);
    }
}
