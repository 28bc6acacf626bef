//! The CUDA driver, which is loaded at run time.

use farside_core::api::{Error, Result, library};
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::LazyLock;

/// A `CUstream`, which is a `cudaStream_t` too.
pub type RawStream = *mut c_void;

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct IpcHandle([u8; 64]);

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// The driver's functions. A `CUdeviceptr`, and every handle but a stream's, is a `usize` here.
        #[expect(non_snake_case, reason = "they are the driver's names")]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        unsafe fn find(library: &Library) -> Result<Driver, libloading::Error> {
            // SAFETY: the functions have these signatures in `cuda.h`.
            unsafe { Ok(Driver { $($name: *library.get(stringify!($name).as_bytes())?),* }) }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut u8, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceGetPCIBusId(*mut u8, c_int, c_int);
    cuDeviceGetByPCIBusId(*mut c_int, *const u8);
    cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut usize, c_int);
    cuCtxPushCurrent_v2(usize);
    cuCtxPopCurrent_v2(*mut usize);
    cuCtxGetDevice(*mut c_int);
    cuCtxSynchronize();
    cuMemAlloc_v2(*mut usize, usize);
    cuMemAllocAsync(*mut usize, usize, RawStream);
    cuMemFreeAsync(usize, RawStream);
    cuMemsetD8_v2(usize, u8, usize);
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemHostUnregister(usize);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, usize);
    cuPointerSetAttribute(*const c_uint, c_int, usize);
    cuIpcGetMemHandle(*mut IpcHandle, usize);
    cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint);
    cuMemcpyHtoD_v2(usize, *const u8, usize);
    cuMemcpyAsync(usize, usize, usize, RawStream);
    cuModuleLoadData(*mut usize, *const u8);
    cuModuleGetFunction(*mut usize, usize, *const c_char);
    cuLaunchKernel(usize, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, RawStream, *const *const c_void, *const *const c_void);
    cuModuleGetLoadingMode(*mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuStreamCreateWithPriority(*mut RawStream, c_uint, c_int);
    cuStreamGetId(RawStream, *mut u64);
    cuStreamGetCaptureInfo_v2(RawStream, *mut c_int, *mut u64, *mut usize, *mut usize, *mut usize);
    cuUserObjectCreate(*mut usize, *const (), unsafe extern "C" fn(*const ()), c_uint, c_uint);
    cuGraphRetainUserObject(usize, usize, c_uint, c_uint);
    cuStreamSynchronize(RawStream);
    cuStreamWriteValue64_v2(RawStream, usize, u64, c_uint);
    cuStreamWaitValue64_v2(RawStream, usize, u64, c_uint);
}

/// For pinned memory: every context may use it, and kernels too.
pub const PORTABLE_AND_MAPPED: c_uint = 3;
pub const LAZY_PEER_ACCESS: c_uint = 1;
/// A CUDA stream waits until the word minus the value, taken as a signed number, is not negative.
pub const AT_LEAST: c_uint = 0;
/// A CUDA stream waits until the word equals the value.
pub const EQUAL: c_uint = 1;

/// The device attributes that Farside requires, each with its description.
const REQUIRED_ATTRIBUTES: [(c_int, &str); 2] =
    [(91, "pinned memory at the CPU's addresses"), (122, "64-bit memory operations on streams")];
const HOST_ATOMICS: c_int = 86;
const PEER_ATOMICS: c_int = 3;

/// Calls the driver, and turns a failure into an error.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::driver().and_then(|driver| driver.check(stringify!($name), (driver.$name)($($argument),*)))
    };
}

pub(crate) use cu;

/// The driver. The first call loads and initializes it.
pub fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver, String>> = LazyLock::new(|| {
        // SAFETY: `find` has the true signatures, and `cuInit` takes no pointer.
        unsafe {
            let driver = library::load(c"libcuda.so.1", find).map_err(|cause| {
                format!("GPU communication needs NVIDIA's driver for CUDA 12 or later ({cause})")
            })?;
            driver.check("cuInit", (driver.cuInit)(0)).map_err(|error| error.to_string())?;
            Ok(driver)
        }
    });
    DRIVER.as_ref().map_err(|problem| Error::Gpu(problem.clone()))
}

impl Driver {
    pub fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the call gives a static string, or null.
        let text = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"" } else { CStr::from_ptr(text) }
        };
        Err(Error::Gpu(format!("{function} failed with code {code}: {}", text.to_string_lossy())))
    }
}

/// A `CUdevice`.
#[derive(Clone, Copy)]
pub struct Device(c_int);

/// A device's PCI bus id, as a C string. It identifies the device to any process on the machine.
pub type BusId = [u8; 32];

// In the functions below, each pointer is to a local value of the size that the call writes.

impl Device {
    fn numbered(ordinal: c_int) -> Result<Self> {
        let (mut device, mut count) = (0, 0);
        // SAFETY: see above.
        unsafe { cu!(cuDeviceGetCount(&mut count)) }?;
        if !(0..count).contains(&ordinal) {
            return Err(Error::Gpu(format!(
                "there is no GPU {ordinal}; this process sees {count}"
            )));
        }
        // SAFETY: see above.
        unsafe { cu!(cuDeviceGet(&mut device, ordinal)) }.map(|()| Self(device))
    }

    /// The device with this ordinal. Fails if the device lacks a required attribute.
    pub fn suitable(ordinal: c_int) -> Result<Self> {
        let device = Self::numbered(ordinal)?;
        match REQUIRED_ATTRIBUTES.into_iter().find(|&(attribute, _)| !device.has(attribute)) {
            Some((_, need)) => Err(Error::Gpu(format!("GPU {ordinal} does not offer {need}"))),
            None => Ok(device),
        }
    }

    /// The value of an attribute, or 0 if the driver does not know it.
    fn attribute(self, attribute: c_int) -> c_int {
        let mut value = 0;
        // SAFETY: see above.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }.map_or(0, |()| value)
    }

    fn has(self, attribute: c_int) -> bool {
        self.attribute(attribute) != 0
    }

    /// Whether a verbs card can register the device's memory, and a kernel then sees the card's writes with no flush.
    pub fn has_gpudirect(self) -> bool {
        const SUPPORTED: c_int = 116;
        const WRITES_ORDERING: c_int = 118;
        const FOR_OWNER: c_int = 100;
        self.has(SUPPORTED)
            && self.attribute(WRITES_ORDERING) >= FOR_OWNER
            && std::path::Path::new("/sys/module/nvidia_peermem").exists()
    }

    pub fn bus_id(self) -> Result<BusId> {
        let mut id = BusId::default();
        // SAFETY: see above. The last byte stays 0.
        unsafe { cu!(cuDeviceGetPCIBusId(id.as_mut_ptr(), id.len() as c_int - 1, self.0)) }
            .map(|()| id)
    }

    /// Whether this device's atomics work on the memory of `other`, which may be the same device.
    pub fn has_atomics_on(self, other: &BusId) -> bool {
        let (mut peer, mut value) = (0, 0);
        // SAFETY: see above, and `other` is checked to be null-terminated.
        unsafe {
            other.contains(&0)
                && cu!(cuDeviceGetByPCIBusId(&mut peer, other.as_ptr())).is_ok()
                && (peer == self.0
                    || cu!(cuDeviceGetP2PAttribute(&mut value, PEER_ATOMICS, self.0, peer)).is_ok()
                        && value != 0)
        }
    }

    /// The context that the CUDA runtime uses.
    pub fn primary_context(self) -> Result<CudaContext> {
        let mut context = 0;
        // SAFETY: see above.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, self.0)) }
            .map(|()| CudaContext(context))
    }
}

/// A `CUcontext`, which is never destroyed.
#[derive(Clone, Copy)]
pub struct CudaContext(usize);

/// Keeps a context current on this thread.
pub struct ContextGuard(PhantomData<*const ()>);

impl CudaContext {
    pub fn enter(self) -> Result<ContextGuard> {
        // SAFETY: the context is live.
        unsafe { cu!(cuCtxPushCurrent_v2(self.0)) }.map(|()| ContextGuard(PhantomData))
    }
}

impl ContextGuard {
    /// An attribute of the memory at `address`. It is 0 if CUDA does not know that memory.
    fn attribute<T: Default>(&self, attribute: c_int, address: usize) -> Result<T> {
        let mut value = T::default();
        // SAFETY: each caller gives the attribute's own type. The call accepts any address.
        unsafe { cu!(cuPointerGetAttributes(1, &attribute, &(&raw mut value).cast(), address)) }
            .map(|()| value)
    }

    /// Whether `address` is in device memory, or in managed memory.
    pub fn is_device_memory(&self, address: usize) -> Result<bool> {
        const TYPE: c_int = 2;
        const IS_MANAGED: c_int = 8;
        const DEVICE: c_uint = 2;
        Ok(self.attribute::<c_uint>(TYPE, address)? == DEVICE
            || self.attribute::<c_uint>(IS_MANAGED, address)? != 0)
    }

    /// Whether the device memory at `address` belongs to another GPU, so that a kernel on this one may not reach it.
    pub fn is_on_other_gpu(&self, address: usize) -> Result<bool> {
        const ORDINAL: c_int = 9;
        let mut own = 0;
        // SAFETY: see above.
        unsafe { cu!(cuCtxGetDevice(&mut own)) }?;
        Ok(Device::numbered(self.attribute(ORDINAL, address)?)?.0 != own)
    }

    /// The end of the registered memory that holds `address`, or 0.
    pub fn end_of_registration(&self, address: usize) -> Result<usize> {
        const START: c_int = 11;
        const SIZE: c_int = 12;
        Ok(self.attribute::<usize>(START, address)? + self.attribute::<usize>(SIZE, address)?)
    }

    /// The graph that `stream` is capturing, if it is capturing one.
    ///
    /// # Safety
    /// The CUDA stream is live.
    pub unsafe fn captured_graph(&self, stream: RawStream) -> Result<Option<usize>> {
        const NONE: c_int = 0;
        const ACTIVE: c_int = 1;
        let (mut status, mut graph) = (0, 0);
        // SAFETY: see above, and the caller's promise.
        unsafe {
            cu!(cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut 0,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        }?;
        match status {
            NONE | ACTIVE => Ok((status == ACTIVE).then_some(graph)),
            _ => Err(Error::Gpu("an earlier error has invalidated the stream's capture".into())),
        }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: see above.
        let _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut 0)) };
    }
}

/// Whether a kernel is loaded only at its first launch.
pub fn loads_lazily() -> bool {
    const LAZY: c_int = 2;
    let mut mode = 0;
    // SAFETY: see above.
    unsafe { cu!(cuModuleGetLoadingMode(&mut mode)) }.is_ok() && mode == LAZY
}

/// One line of text about the driver, and one about each GPU.
pub fn describe() -> Result<Vec<String>> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: see above.
    unsafe { cu!(cuDriverGetVersion(&mut version)).and(cu!(cuDeviceGetCount(&mut count))) }?;
    let line = |ordinal| {
        let (device, mut name) = (Device::numbered(ordinal)?, [0; 128]);
        // SAFETY: see above.
        unsafe { cu!(cuDeviceGetName(name.as_mut_ptr(), 127, device.0)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let features =
            REQUIRED_ATTRIBUTES.into_iter().chain([(HOST_ATOMICS, "atomics on the CPU's memory")]);
        let features = features.map(|(attribute, what)| {
            format!("; {} {what}", if device.has(attribute) { "has" } else { "lacks" })
        });
        let gpudirect = if device.has_gpudirect() { "has" } else { "lacks" };
        Ok(format!("{ordinal}: {name}{}; {gpudirect} GPUDirect RDMA", features.collect::<String>()))
    };
    [Ok(format!("CUDA {}.{}", version / 1000, version % 1000 / 10))]
        .into_iter()
        .chain((0..count).map(line))
        .collect()
}
