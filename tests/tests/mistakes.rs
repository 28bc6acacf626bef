//! Each mistake ends the job with a message that names the PE, the routine and the value.

use farside_tests::{Program, source};

#[rustfmt::skip]
const MESSAGES: &[(&str, &[&str])] = &[
    ("p_before_init", &["PE ", "shmem_long_p: called before shmem_init"]),
    ("malloc_before_init", &["PE ", "shmem_malloc: called before shmem_init"]),
    ("fence_before_init", &["PE ", "shmem_fence: called before shmem_init"]),
    ("my_pe_before_init", &["PE ", "shmem_my_pe: called before shmem_init"]),
    ("finalize_before_init", &["PE ", "shmem_finalize: called before shmem_init"]),
    ("after_finalize", &["PE ", "shmem_long_g: called after shmem_finalize"]),
    ("forked", &["PE 2: shmem_long_p: this process was forked"]),
    ("unequal_malloc", &["PE ", "shmem_malloc: this PE asked for", "00 bytes, but PE ", "00 bytes"]),
    ("unequal_free", &["PE ", "this PE asked", "but PE"]),
    ("unequal_reduce", &["PE ", "shmem_long_sum_reduce", "a reduction of", "a reduction of"]),
    ("unequal_root", &["PE ", "shmem_long_broadcast", "from root", "from root"]),
    ("lone_malloc", &["PE ", "this PE is in a", "but PE ", "is in a"]),
    ("pe_too_high", &["PE 2: shmem_long_p: pe 3 is out of range", "0 to 2"]),
    ("pe_negative", &["PE 2: shmem_getmem: pe -1 is out of range"]),
    ("pe_outside_team", &["PE 2: shmem_ctx_long_atomic_inc: pe 1 is out of range", "0 to 0"]),
    ("pe_in_quiet", &["PE 2: shmem_pe_quiet: pe 3 is out of range"]),
    ("pe_long_double", &["PE 2: shmem_longdouble_p: pe 70000 is out of range"]),
    ("root", &["PE 2: shmem_long_broadcast: PE_root 1 is out of range"]),
    ("stack", &["PE 2: shmem_long_p: dest 0x", "is on the stack; use shmem_malloc"]),
    ("private", &["PE 2: shmem_long_get: source 0x", "neither the symmetric heap"]),
    ("null", &["PE 2: shmem_long_put: dest 0x0 is null"]),
    ("constant", &["PE 2: shmem_long_p: dest 0x", "is read-only"]),
    ("peer_address", &["PE 2: shmem_long_p: dest 0x", "shmem_ptr"]),
    ("past_heap", &["PE 2: shmem_long_put: dest 0x", "8388608 bytes runs past the end of the symmetric heap"]),
    ("past_statics", &["PE 2: shmem_long_iput: dest 0x", "past the end of static data"]),
    ("count_overflow", &["PE 2: shmem_long_put: dest 0x", "past the end"]),
    ("signal_on_stack", &["PE 2: shmem_long_put_signal: sig_addr 0x", "on the stack"]),
    ("wait_on_stack", &["PE 2: shmem_long_wait_until: ivar 0x", "on the stack"]),
    ("lock_on_stack", &["PE 2: shmem_set_lock: lock 0x", "on the stack"]),
    ("reduce_on_stack", &["PE 2: shmem_long_sum_reduce: dest 0x", "on the stack"]),
    ("psync_on_stack", &["PE 2: shmem_barrier: pSync 0x", "on the stack"]),
    ("misaligned_atomic", &["PE 2: shmem_long_atomic_add: dest 0x", "4 is misaligned", "multiple of 8"]),
    ("misaligned_signal", &["PE 2: shmem_signal_set: sig_addr 0x", "1 is misaligned"]),
    ("misaligned_wait", &["PE 2: shmem_int_test: ivar 0x", "2 is misaligned"]),
    ("comparison", &["PE 2: shmem_long_test: cmp 42"]),
    ("signal_operator", &["PE 2: shmem_long_put_signal: sig_op 42"]),
    ("alignment", &["PE 2: shmem_align: alignment 24"]),
    ("free_inside", &["PE 2: shmem_free: 0x", "not the start of a live block"]),
    ("stale_team", &["PE 2: shmem_team_sync: team 0x", "destroyed"]),
    ("stale_context", &["PE 2: shmem_ctx_long_p: context 0x", "destroyed"]),
    ("invalid_team", &["PE 2: shmem_team_sync", "SHMEM_TEAM_INVALID"]),
    ("invalid_context", &["PE 2: shmem_ctx_long_p", "SHMEM_CTX_INVALID"]),
    ("destroy_world", &["PE 2: shmem_team_destroy", "cannot be destroyed"]),
    ("unheld_lock", &["PE 2: shmem_clear_lock: the lock at 0x", "not held"]),
    ("active_set", &["PE 2: shmem_barrier: PE_start 0, logPE_stride 1 and PE_size 3"]),
    ("not_in_set", &["PE 2: shmem_barrier", "not in the active set"]),
    ("unequal_nb", &["PE ", "shmem_req_wait: this PE is in a reduction of", "a reduction of"]),
    ("unequal_root_nb", &["PE ", "shmem_req_wait", "from root", "from root"]),
    ("short_collect_nb", &["PE ", "shmem_req_wait: dest has room for", "3145728"]),
    ("unequal_plan", &["PE ", "shmemx_plan_", "the planning of", "the planning of"]),
    ("lone_start", &["PE ", "shmem_team_destroy", "from 0 to 1 nonblocking"]),
    ("root_nb", &["PE 2: shmem_long_broadcast_nb: PE_root 1 is out of range"]),
    ("stack_nb", &["PE 2: shmem_long_alltoall_nb: dest 0x", "on the stack"]),
    ("stale_request", &["PE 2: shmem_req_test: request 0x", "has been completed"]),
    ("stale_plan", &["PE 2: shmemx_plan_start: plan 0x", "destroyed"]),
    ("leaked_requests", &["PE 2: shmemx_plan_start: a PE can hold 262144 requests"]),
];

fn every_mistake_is_named(flags: &[&str]) {
    let program = Program::build("programs/mistakes.c", flags);
    program.run(3, &["none"]).succeeds();
    program
        .run(3, &["unmatched_at_finalize"])
        .ends_with(0, &["PE 2: finalize: cancelled 1 nonblocking"]);
    program
        .run(3, &["unwatched_failure"])
        .ends_with(0, &["PE 2: an operation that has no request failed: dest"]);
    for (mistake, words) in MESSAGES {
        program.run(3, &[mistake]).ends_with(1, words);
    }
}

#[test]
fn through_the_library() {
    every_mistake_is_named(&[]);
}

#[test]
fn through_the_inline_forms() {
    every_mistake_is_named(&["--inline"]);
}

/// The calls of `null_pointers.c`, and the argument that is null in each.
const NULL_POINTERS: &[(&str, &str)] = &[
    ("shmem_putmem", "source"),
    ("shmem_long_get", "dest"),
    ("shmem_ctx_put64_nbi", "source"),
    ("shmem_long_get_nbi", "dest"),
    ("shmem_long_iput", "source"),
    ("shmem_long_ibget", "dest"),
    ("shmem_long_put_signal", "source"),
    ("shmem_putmem_signal_nbi", "source"),
    ("shmem_long_atomic_fetch_add_nbi", "fetch"),
    ("shmem_long_atomic_fetch_nbi", "fetch"),
    ("shmem_pe_quiet", "target_pes"),
    ("shmem_long_test_some", "indices"),
    ("shmem_long_wait_until_all_vector", "cmp_values"),
    ("shmem_long_alltoall", "source"),
    ("shmemx_req_wait_some", "indices"),
    ("shmemx_req_test_some", "ndone"),
    ("shmemx_req_wait_any", "which"),
    ("shmem_ctx_create", "ctx"),
    ("shmem_ctx_get_team", "team"),
    ("shmem_team_split_strided", "new_team"),
    ("shmem_team_split_2d", "yaxis_team"),
    ("shmem_query_initialized", "initialized"),
    ("shmem_query_thread", "provided"),
    ("shmem_info_get_version", "minor"),
    ("shmem_info_get_name", "name"),
];

#[test]
fn a_null_pointer_is_named_unless_its_length_is_zero() {
    /// The puts, gets and atomics, whose paths depend on the job and on the inline forms.
    const TRANSFERS: usize = 10;
    let [plain, inline] =
        [&[][..], &["--inline"]].map(|flags| Program::build("programs/null_pointers.c", flags));
    for (program, options, count) in [
        (&plain, "", NULL_POINTERS.len()),
        (&inline, "", TRANSFERS),
        (&plain, "--virtual-nodes 2", TRANSFERS),
        (&plain, "--check", 2),
    ] {
        program
            .run_with(options, 2, &[])
            .ends_with(0, &["shmemx_plan_long_iput", "source is null"]);
        for (routine, argument) in &NULL_POINTERS[..count] {
            program.run_with(options, 2, &[routine]).ends_with(1, &[routine, argument, "is null"]);
        }
    }
}

#[test]
fn on_the_smallest_stack() {
    let shim = source("programs/small_stack.c");
    every_mistake_is_named(&[shim.to_str().unwrap(), "-Wl,--wrap=main"]);
}
