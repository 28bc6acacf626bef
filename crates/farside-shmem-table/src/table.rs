//! Every routine of the C library. [`expand`] explains the rows.

use crate::routine::{Routine, expand};
use crate::types::*;

#[derive(Default)]
struct Table(Vec<Routine>);

impl Table {
    fn row(&mut self, prototype: &str, types: &str, body: &str) {
        self.0.extend(expand(prototype, types, body));
    }
}

pub fn routines() -> Vec<Routine> {
    let mut table = Table::default();
    for (prototype, body) in UNTYPED.iter().chain(DEFERRED).chain(MAILBOXES).chain(GPU) {
        table.row(prototype, "", body);
    }
    rma(&mut table);
    planned_rma(&mut table);
    atomics(&mut table);
    waits(&mut table);
    collectives(&mut table);
    reductions(&mut table);
    short_floats(&mut table);
    streams(&mut table);
    table.0
}

#[rustfmt::skip]
const UNTYPED: &[(&str, &str)] = &[
    ("void shmem_init(void)", "setup::init"),
    ("int shmem_init_thread(int requested, int *provided)", "setup::init_thread"),
    ("void shmem_finalize(void)", "setup::finalize"),
    ("void shmem_global_exit(int status)", "setup::global_exit"),
    ("void shmem_query_initialized(int *initialized)", "query::initialized"),
    ("void shmem_query_thread(int *provided)", "query::thread_level"),
    ("int shmem_my_pe(void)", "query::my_pe"),
    ("int shmem_n_pes(void)", "query::n_pes"),
    ("int shmem_pe_accessible(int pe)", "query::pe_accessible"),
    ("int shmem_addr_accessible(const void *addr, int pe)", "query::addr_accessible"),
    ("void *shmem_ptr(const void *dest, int pe)", "query::ptr"),
    ("void *shmem_team_ptr(shmem_team_t team, const void *dest, int pe)", "query::team_ptr"),
    ("void shmem_info_get_version(int *major, int *minor)", "query::version"),
    ("void shmem_info_get_name(char *name)", "query::name"),
    ("void shmem_pcontrol(int level, ...)", "setup::pcontrol"),

    ("void *shmem_malloc(size_t size)", "heap::malloc"),
    ("void *shmem_malloc_with_hints(size_t size, long hints)", "heap::malloc_with_hints"),
    ("void *shmem_calloc(size_t count, size_t size)", "heap::calloc"),
    ("void *shmem_align(size_t alignment, size_t size)", "heap::align"),
    ("void *shmem_realloc(void *ptr, size_t size)", "heap::realloc"),
    ("void shmem_free(void *ptr)", "heap::free"),

    ("int shmem_team_my_pe(shmem_team_t team)", "team::my_pe"),
    ("int shmem_team_n_pes(shmem_team_t team)", "team::n_pes"),
    ("int shmem_team_translate_pe(shmem_team_t src_team, int src_pe, shmem_team_t dest_team)", "team::translate_pe"),
    ("int shmem_team_get_config(shmem_team_t team, long config_mask, shmem_team_config_t *config)", "team::get_config"),
    ("int shmem_team_split_strided(shmem_team_t parent_team, int start, int stride, int size, \
      const shmem_team_config_t *config, long config_mask, shmem_team_t *new_team)", "team::split_strided"),
    ("int shmem_team_split_2d(shmem_team_t parent_team, int xrange, \
      const shmem_team_config_t *xaxis_config, long xaxis_mask, shmem_team_t *xaxis_team, \
      const shmem_team_config_t *yaxis_config, long yaxis_mask, shmem_team_t *yaxis_team)", "team::split_2d"),
    ("void shmem_team_destroy(shmem_team_t team)", "team::destroy"),

    ("int shmem_ctx_create(long options, shmem_ctx_t *ctx)", "context::create"),
    ("int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)", "context::create_on"),
    ("void shmem_ctx_destroy(shmem_ctx_t ctx)", "context::destroy"),
    ("int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)", "context::get_team"),
    ("void shmem_ctx_session_start(shmem_ctx_t ctx, long options, \
      const shmem_ctx_session_config_t *config, long config_mask)", "session::start"),
    ("void shmem_ctx_session_stop(shmem_ctx_t ctx)", "session::stop"),

    ("void shmem_@fence(void)", "completion::fence"),
    ("void shmem_@quiet(void)", "completion::quiet"),
    ("void shmem_@pe_quiet(const int *target_pes, size_t npes)", "completion::pe_quiet"),
    ("void shmem_@local_complete(void)", "completion::local_complete"),

    ("void shmem_@signal_set(uint64_t *sig_addr, uint64_t signal, int pe)", "signal::set"),
    ("void shmem_@signal_add(uint64_t *sig_addr, uint64_t signal, int pe)", "signal::add"),
    ("uint64_t shmem_signal_fetch(const uint64_t *sig_addr)", "signal::fetch"),
    ("uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t cmp_value)", "signal::wait_until"),

    ("void shmem_set_lock(long *lock)", "lock::set"),
    ("int shmem_test_lock(long *lock)", "lock::test"),
    ("void shmem_clear_lock(long *lock)", "lock::clear"),

    ("void shmem_barrier_all(void)", "collective::barrier_all"),
    ("void shmem_sync_all(void)", "collective::sync_all"),
    ("int shmem_team_sync(shmem_team_t team)", "collective::sync"),

    // Deprecated.
    ("void start_pes(int npes)", "setup::start_pes"),
    ("int _my_pe(void)", "query::my_pe"),
    ("int _num_pes(void)", "query::n_pes"),
    ("void *shmalloc(size_t size)", "heap::malloc"),
    ("void *shmemalign(size_t alignment, size_t size)", "heap::align"),
    ("void *shrealloc(void *ptr, size_t size)", "heap::realloc"),
    ("void shfree(void *ptr)", "heap::free"),
    ("void shmem_wait(long *ivar, long cmp_value)", "watch::wait_while"),
    ("void shmem_wait_until(long *ivar, int cmp, long cmp_value)", "watch::wait_until"),
    ("void shmem_barrier(int PE_start, int logPE_stride, int PE_size, long *pSync)", "active_set::barrier"),
    ("void shmem_sync(int PE_start, int logPE_stride, int PE_size, long *pSync)", "active_set::sync"),

    // Outside the standard, for programs written for Sandia OpenSHMEM.
    ("long shmem_swap(long *dest, long value, int pe)", "atomic::swap"),
    ("void shmem_set_cache_inv(void)", "completion::cache"),
    ("void shmem_clear_cache_inv(void)", "completion::cache"),
    ("void shmem_udcflush(void)", "completion::cache"),
    ("void shmem_set_cache_line_inv(void *dest)", "completion::cache_line"),
    ("void shmem_clear_cache_line_inv(void *dest)", "completion::cache_line"),
    ("void shmem_udcflush_line(void *dest)", "completion::cache_line"),
    ("void shmemx_@signal_set(uint64_t *sig_addr, uint64_t signal, int pe)", "signal::set"),
    ("void shmemx_@signal_add(uint64_t *sig_addr, uint64_t signal, int pe)", "signal::add"),
    ("double shmemx_wtime(void)", "query::wtime"),

    // Farside's own.
    ("int shmemx_get_uniqueid(shmemx_uniqueid_t *id)", "setup::get_unique_id"),
    ("int shmemx_init_uniqueid(const shmemx_uniqueid_t *id, int my_pe, int n_pes)", "setup::init_by_id"),
    ("size_t shmemx_heap_size(void)", "heap::size"),
    ("size_t shmemx_heap_free_space(void)", "heap::free_space"),
    ("int shmemx_region_register(void *buffer, size_t size)", "region::register"),
    ("int shmemx_region_unregister(void *buffer)", "region::unregister"),
];

/// Nonblocking collectives, requests and plans.
#[rustfmt::skip]
const DEFERRED: &[(&str, &str)] = &[
    ("int shmem_team_sync_nb(shmem_team_t team, shmem_req_h *request)", "nonblocking::sync"),
    ("int shmemx_barrier_nb(shmem_team_t team, shmem_req_h *request)", "nonblocking::barrier"),
    ("int shmemx_sync_all_nb(shmem_req_h *request)", "nonblocking::sync_all"),
    ("int shmemx_barrier_all_nb(shmem_req_h *request)", "nonblocking::barrier_all"),
    ("int shmemx_team_complete(shmem_team_t team)", "nonblocking::complete"),

    ("int shmem_req_test(shmem_req_h *request)", "request::test"),
    ("int shmem_req_wait(shmem_req_h *request)", "request::wait"),
    ("int shmemx_req_test_all(shmem_req_h *requests, size_t nreqs)", "request::test_all"),
    ("int shmemx_req_wait_all(shmem_req_h *requests, size_t nreqs)", "request::wait_all"),
    ("int shmemx_req_test_any(shmem_req_h *requests, size_t nreqs, size_t *which)", "request::any::<false>"),
    ("int shmemx_req_wait_any(shmem_req_h *requests, size_t nreqs, size_t *which)", "request::any::<true>"),
    ("int shmemx_req_test_some(shmem_req_h *requests, size_t nreqs, size_t *indices, size_t *ndone)", "request::some::<false>"),
    ("int shmemx_req_wait_some(shmem_req_h *requests, size_t nreqs, size_t *indices, size_t *ndone)", "request::some::<true>"),

    ("int shmemx_plan_create(shmem_team_t team, shmemx_plan_t *plan)", "plan::create"),
    ("int shmemx_plan_start(shmemx_plan_t plan, size_t runs, shmem_req_h *request)", "plan::start"),
    ("int shmemx_plan_cancel(shmemx_plan_t plan)", "plan::cancel"),
    ("void shmemx_plan_destroy(shmemx_plan_t plan)", "plan::destroy"),
    ("int shmemx_plan_wait(shmemx_plan_t plan, const uint64_t *sig_addr, uint64_t threshold, uint64_t stride)", "plan::steps::wait"),
    ("int shmemx_plan_signal(shmemx_plan_t plan, uint64_t *sig_addr, uint64_t signal, int sig_op, int pe)", "plan::steps::signal"),
    ("int shmemx_plan_fence(shmemx_plan_t plan)", "plan::steps::fence"),
    ("int shmemx_plan_quiet(shmemx_plan_t plan)", "plan::steps::quiet"),
    ("int shmemx_plan_sync(shmemx_plan_t plan)", "plan::collective::sync"),
    ("int shmemx_plan_barrier(shmemx_plan_t plan)", "plan::collective::barrier"),
];

#[rustfmt::skip]
const MAILBOXES: &[(&str, &str)] = &[
    ("int shmemx_mailbox_create(shmem_team_t team, size_t item_bytes, shmemx_mailbox_handler_t *handler, \
      void *arg, shmemx_mailbox_t *box)", "mailbox::create"),
    ("int shmemx_mailbox_send(shmemx_mailbox_t box, const void *item, int pe)", "mailbox::send"),
    ("int shmemx_mailbox_drain(shmemx_mailbox_t box)", "mailbox::drain"),
    ("void shmemx_mailbox_destroy(shmemx_mailbox_t box)", "mailbox::destroy"),
];

#[rustfmt::skip]
const GPU: &[(&str, &str)] = &[
    ("int shmemx_cuda_init(int device, size_t heap_bytes, size_t device_bytes)", "gpu::init"),
    ("void *shmemx_cuda_malloc(size_t size)", "gpu::malloc"),
    ("void shmemx_cuda_free(void *ptr)", "gpu::free"),
    ("void *shmemx_cuda_ptr(const void *dest, int pe)", "gpu::ptr"),
    ("int shmemx_cuda_device(struct shmemx_device *device)", "gpu::device"),
    ("int shmemx_plan_trigger(shmemx_plan_t plan, uint64_t arrivals, struct shmemx_trigger *trigger)", "gpu::trigger"),
];

const PLAN: &str = "shmemx_plan_t plan";
const REQUEST: &str = "shmem_req_h *request";
const BUFFERS: &str = "TYPE *dest, const TYPE *source";
const STRIDES: &str = "ptrdiff_t dst, ptrdiff_t sst";
const ACTIVE_SET: &str = "int PE_start, int logPE_stride, int PE_size";

fn rma(table: &mut Table) {
    table.row("void shmem_@$_p(TYPE *dest, TYPE value, int pe)", RMA, "rma::p");
    table.row("TYPE shmem_@$_g(const TYPE *source, int pe)", RMA, "rma::g");
    let mut forms =
        |prefix: &str, verb: &str, suffix: &str, rest: &str, sizes: &str, body: &str| {
            let list = format!("({BUFFERS}, {rest}, int pe)");
            table.row(&format!("void {prefix}_@$_{verb}{suffix}{list}"), RMA, body);
            table.row(&format!("void {prefix}_@{verb}${suffix}{list}"), sizes, body);
        };
    let sizes_and_mem = format!("{SIZES} mem");
    for nbi in ["", "_nbi"] {
        forms("shmem", "put", nbi, "size_t nelems", &sizes_and_mem, &format!("rma::put{nbi}"));
        forms("shmem", "get", nbi, "size_t nelems", &sizes_and_mem, &format!("rma::get{nbi}"));
        let rest = "size_t nelems, uint64_t *sig_addr, uint64_t signal, int sig_op";
        forms(
            "shmem",
            "put",
            &format!("_signal{nbi}"),
            rest,
            &sizes_and_mem,
            &format!("signal::put::<_, {}>", nbi.is_empty()),
        );
    }
    for verb in ["iput", "iget"] {
        forms(
            "shmem",
            verb,
            "",
            &format!("{STRIDES}, size_t nelems"),
            SIZES,
            &format!("rma::{verb}::<_, true>"),
        );
    }
    for verb in ["iput", "iget", "ibput", "ibget"] {
        let counts =
            if verb.starts_with("ib") { "size_t bsize, size_t nblocks" } else { "size_t nelems" };
        forms(
            "shmemx",
            verb,
            "_nbi",
            &format!("{STRIDES}, {counts}"),
            SIZES,
            &format!("rma::{verb}::<_, false>"),
        );
    }
    for prefix in ["shmem", "shmemx"] {
        for verb in ["ibput", "ibget"] {
            let rest = format!("{STRIDES}, size_t bsize, size_t nblocks");
            forms(prefix, verb, "", &rest, SIZES, &format!("rma::{verb}::<_, true>"));
        }
    }
}

fn planned_rma(table: &mut Table) {
    const SIGNAL: &str = "uint64_t *sig_addr, uint64_t signal, int sig_op";
    let (strided, blocked) =
        (format!("{STRIDES}, size_t nelems"), format!("{STRIDES}, size_t bsize, size_t nblocks"));
    for (verb, suffix, rest, sizes, body) in [
        ("put", "", "size_t nelems", "mem", "put"),
        ("get", "", "size_t nelems", "mem", "get"),
        ("put", "_signal", &format!("size_t nelems, {SIGNAL}"), "mem", "put_signal"),
        ("iput", "", &strided, SIZES, "strided::<_, true>"),
        ("iget", "", &strided, SIZES, "strided::<_, false>"),
        ("ibput", "", &blocked, SIZES, "blocked::<_, true>"),
        ("ibget", "", &blocked, SIZES, "blocked::<_, false>"),
    ] {
        let (list, body) =
            (format!("({PLAN}, {BUFFERS}, {rest}, int pe)"), format!("plan::steps::{body}"));
        table.row(&format!("int shmemx_plan_$_{verb}{suffix}{list}"), RMA, &body);
        table.row(&format!("int shmemx_plan_{verb}${suffix}{list}"), sizes, &body);
    }
}

fn atomics(table: &mut Table) {
    const VALUE: &str = "TYPE *dest, TYPE value, int pe";
    let extended = format!("float double {AMO}");
    // The name, the deprecated name, the parameters, the types, and whether it fetches.
    for (name, old_name, list, types, fetches) in [
        ("fetch", "fetch", "const TYPE *source, int pe", &*extended, true),
        ("set", "set", VALUE, &extended, false),
        ("swap", "swap", VALUE, &extended, true),
        ("compare_swap", "cswap", "TYPE *dest, TYPE cond, TYPE value, int pe", AMO, true),
        ("fetch_inc", "finc", "TYPE *dest, int pe", AMO, true),
        ("inc", "inc", "TYPE *dest, int pe", AMO, false),
        ("fetch_add", "fadd", VALUE, AMO, true),
        ("add", "add", VALUE, AMO, false),
        ("fetch_and", "", VALUE, BITWISE_AMO, true),
        ("and", "", VALUE, BITWISE_AMO, false),
        ("fetch_or", "", VALUE, BITWISE_AMO, true),
        ("or", "", VALUE, BITWISE_AMO, false),
        ("fetch_xor", "", VALUE, BITWISE_AMO, true),
        ("xor", "", VALUE, BITWISE_AMO, false),
    ] {
        let (returns, body) = (if fetches { "TYPE" } else { "void" }, format!("atomic::{name}"));
        table.row(&format!("{returns} shmem_@$_atomic_{name}({list})"), types, &body);
        if fetches {
            let prototype = format!("void shmem_@$_atomic_{name}_nbi(TYPE *fetch, {list})");
            table.row(&prototype, types, &format!("{body}_nbi"));
        }
        let fetch = if fetches { "TYPE *fetch, " } else { "" };
        let prototype = format!("int shmemx_plan_$_atomic_{name}({PLAN}, {fetch}{list})");
        table.row(&prototype, types, &format!("plan::{body}"));
        if !old_name.is_empty() {
            table.row(&format!("{returns} shmem_$_{old_name}({list})"), types, &body);
        }
    }
}

fn waits(table: &mut Table) {
    let types = format!("short ushort {AMO}");
    table.row("void shmem_$_wait(TYPE *ivar, TYPE cmp_value)", OLD_INTEGERS, "watch::wait_while");
    for (verb, result) in [("wait_until", "void"), ("test", "int")] {
        let prototype = format!("{result} shmem_$_{verb}(TYPE *ivar, int cmp, TYPE cmp_value)");
        table.row(&prototype, &types, &format!("watch::{verb}"));
        for (which, returns, indices) in
            [("all", result, ""), ("any", "size_t", ""), ("some", "size_t", "size_t *indices, ")]
        {
            for (suffix, values) in [("", "TYPE cmp_value"), ("_vector", "const TYPE *cmp_values")]
            {
                let prototype = format!(
                    "{returns} shmem_$_{verb}_{which}{suffix}(TYPE *ivars, size_t nelems, \
                     {indices}const int *status, int cmp, {values})"
                );
                table.row(&prototype, &types, &format!("watch::{verb}_{which}"));
            }
        }
    }
}

/// Adds a collective's blocking form and its nonblocking form, with these two prefixes, and its plan step.
fn collective(
    table: &mut Table,
    [blocking, prefix]: [&str; 2],
    name: &str,
    rest: &str,
    types: &str,
    body: &str,
) {
    let list = format!("{BUFFERS}, {rest}");
    for (prototype, module) in [
        (format!("int {blocking}_{name}(shmem_team_t team, {list})"), "collective"),
        (format!("int {prefix}_{name}_nb(shmem_team_t team, {list}, {REQUEST})"), "nonblocking"),
        (format!("int shmemx_plan_{name}({PLAN}, {list})"), "plan::collective"),
    ] {
        table.row(&prototype, types, &format!("{module}::{body}"));
    }
}

fn collectives(table: &mut Table) {
    for (name, rest) in [
        ("broadcast", "size_t nelems, int PE_root"),
        ("collect", "size_t nelems"),
        ("fcollect", "size_t nelems"),
        ("alltoall", "size_t nelems"),
        ("alltoalls", &format!("{STRIDES}, size_t nelems")),
    ] {
        // The OpenSHMEM proposal for nonblocking collectives has these two, so they are not
        // `shmemx`.
        let nonblocking =
            if ["broadcast", "alltoall"].contains(&name) { "shmem" } else { "shmemx" };
        for (pattern, types) in [(format!("$_{name}"), RMA), (format!("{name}$"), "mem")] {
            collective(table, ["shmem", nonblocking], &pattern, rest, types, name);
        }
        let prototype = format!("void shmem_{name}$({BUFFERS}, {rest}, {ACTIVE_SET}, long *pSync)");
        table.row(&prototype, "32 64", &format!("active_set::{name}"));
    }
}

/// Each reduction operator, the types of its team routine, and the types of its deprecated
/// `_to_all` routine.
fn operators() -> [(&'static str, String, String); 7] {
    let bitwise = (format!("{OLD_INTEGERS} {BITWISE_REDUCE}"), OLD_INTEGERS.to_string());
    let ordered = (RMA.to_string(), format!("{OLD_INTEGERS} float double longdouble"));
    let arithmetic = (format!("{RMA} {COMPLEX}"), format!("{} {COMPLEX}", ordered.1));
    [
        ("And", &bitwise),
        ("Or", &bitwise),
        ("Xor", &bitwise),
        ("Max", &ordered),
        ("Min", &ordered),
        ("Sum", &arithmetic),
        ("Prod", &arithmetic),
    ]
    .map(|(operator, (types, old_types))| (operator, types.clone(), old_types.clone()))
}

fn reductions(table: &mut Table) {
    for (operator, types, old_types) in &operators() {
        let (name, operator) = (operator.to_lowercase(), format!("::<_, operator::{operator}>"));
        collective(
            table,
            ["shmem", "shmemx"],
            &format!("$_{name}_reduce"),
            "size_t nreduce",
            types,
            &format!("reduce{operator}"),
        );
        let prototype =
            format!("int shmemx_plan_$_{name}_reduce_local({PLAN}, {BUFFERS}, size_t nreduce)");
        table.row(&prototype, types, &format!("plan::steps::fold{operator}"));
        let prototype = format!(
            "void shmem_$_{name}_to_all({BUFFERS}, int nreduce, {ACTIVE_SET}, TYPE *pWrk, long *pSync)"
        );
        table.row(&prototype, old_types, &format!("active_set::reduce{operator}"));
    }
    let summed = format!("{RMA} {COMPLEX}");
    for scan in ["inscan", "exscan"] {
        let (name, body) = (format!("$_sum_{scan}"), format!("{scan}::<_, operator::Sum>"));
        collective(table, ["shmem", "shmemx"], &name, "size_t nelems", &summed, &body);
        let prototype = format!("int shmemx_{name}(shmem_team_t team, {BUFFERS}, size_t nelems)");
        table.row(&prototype, &summed, &format!("collective::{body}"));
    }
}

/// Reductions and scans on 16-bit floating-point numbers, whose blocking forms are extensions too.
fn short_floats(table: &mut Table) {
    let reductions = ["Max", "Min", "Sum", "Prod"].map(|operator| (operator, "reduce", "nreduce"));
    let scans = ["inscan", "exscan"].map(|scan| ("Sum", scan, "nelems"));
    for (operator, verb, count) in reductions.into_iter().chain(scans) {
        let name = format!("$_{}_{verb}", operator.to_lowercase());
        let (rest, body) =
            (format!("size_t {count}"), format!("{verb}::<_, operator::{operator}>"));
        collective(table, ["shmemx"; 2], &name, &rest, SHORT_FLOATS, &body);
    }
}

fn streams(table: &mut Table) {
    const SIGNAL: &str = "uint64_t *sig_addr, uint64_t signal, int sig_op, int pe";
    const TEAM: &str = "shmem_team_t team";
    let mut row = |name: &str, list: &str, types: &str, body: &str| {
        let list = format!("{list}, struct CUstream_st *stream");
        let prototype = format!("int shmemx_{name}_on_stream({})", list.trim_start_matches(", "));
        table.row(&prototype, types, &format!("gpu::{body}"));
    };
    for (name, list, body) in [
        ("signal_op", SIGNAL, "signal"),
        ("signal_wait_until", "uint64_t *sig_addr, int cmp, uint64_t cmp_value", "wait"),
        (
            "signal_wait_epoch",
            "uint64_t *sig_addr, uint64_t threshold, uint64_t stride",
            "wait_epoch",
        ),
        ("quiet", "", "quiet"),
        ("barrier_all", "", "barrier_all"),
        ("sync_all", "", "sync_all"),
        ("barrier", TEAM, "barrier"),
        ("team_sync", TEAM, "sync"),
        ("plan_start", "shmemx_plan_t plan, size_t runs", "start_plan"),
        ("plan_wait", PLAN, "await_plan"),
        ("req_wait", "shmem_req_h request", "await_request"),
    ] {
        row(name, list, "", body);
    }
    let mut forms = |verb: &str, suffix: &str, list: &str, body: &str| {
        row(&format!("$_{verb}{suffix}"), list, RMA, body);
        row(&format!("{verb}${suffix}"), list, "mem", body);
    };
    let sized = format!("{BUFFERS}, size_t nelems");
    for nbi in ["", "_nbi"] {
        forms("put", nbi, &format!("{sized}, int pe"), "put");
        forms("get", nbi, &format!("{sized}, int pe"), "get");
        forms("put", &format!("_signal{nbi}"), &format!("{sized}, {SIGNAL}"), "put_signal");
    }
    for (name, root) in [("broadcast", ", int PE_root"), ("fcollect", ""), ("alltoall", "")] {
        forms(name, "", &format!("{TEAM}, {sized}{root}"), name);
    }
    for (operator, types, _) in operators() {
        let (name, body) = (operator.to_lowercase(), format!("reduce::<_, operator::{operator}>"));
        let is_arithmetic = ["Max", "Min", "Sum", "Prod"].contains(&operator);
        let types = if is_arithmetic { format!("{types} {SHORT_FLOATS}") } else { types };
        row(
            &format!("$_{name}_reduce"),
            &format!("{TEAM}, {BUFFERS}, size_t nreduce"),
            &types,
            &body,
        );
    }
}
