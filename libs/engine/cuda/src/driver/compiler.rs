//! NVRTC, which compiles the kernels for the GPU at hand.

use std::ffi::{CString, c_char, c_int};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::library::{LEAST_VERSION, functions, installed};
use crate::Error;

functions!(Nvrtc {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
    fn nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> nvrtcResult;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> nvrtcResult;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
});

pub struct Compiler {
    nvrtc: Nvrtc,
    pub version: i32,
}

pub struct Compiled {
    pub(super) image: Vec<u8>,
    /// The compiler's log, which lists each kernel's registers and spills.
    #[cfg_attr(not(test), expect(dead_code))]
    pub log: String,
}

fn checked(result: nvrtcResult) -> Result<(), nvrtcResult> {
    if result == nvrtcResult::NVRTC_SUCCESS { Ok(()) } else { Err(result) }
}

impl Compiler {
    /// Finds the newest NVRTC whose output this version of the driver can load.
    pub fn for_driver(driver: i32) -> Result<Self, Error> {
        let nvrtc = installed("nvrtc", driver).find_map(Nvrtc::of).ok_or(Error::NoCompiler { driver })?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two integers.
        _ = unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
        let compiler = Self { nvrtc, version: 1000 * major + 10 * minor };
        if compiler.version < LEAST_VERSION { Err(Error::OldCompiler(compiler.version)) } else { Ok(compiler) }
    }

    /// Compiling needs no GPU.
    pub fn compile(&self, source: &str, capability: u32) -> Result<Compiled, Error> {
        let (nvrtc, mut program) = (&self.nvrtc, null_mut());
        let [source, target] =
            [source, &format!("--gpu-architecture=sm_{capability}")].map(|it| CString::new(it).expect("it is text"));
        let options = [target.as_ptr(), c"--std=c++17".as_ptr(), c"--ptxas-options=--verbose".as_ptr()];
        let failed = |result, log: &str| Error::Compile(format!("{result:?} for sm_{capability}: {log}"));
        // SAFETY: the program and its source live until it is destroyed, and each buffer has the size that NVRTC gave.
        unsafe {
            let created =
                (nvrtc.nvrtcCreateProgram)(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null());
            checked(created).map_err(|result| failed(result, ""))?;
            let read = |size_of: unsafe extern "C" fn(_, *mut usize) -> _,
                        copy: unsafe extern "C" fn(_, *mut c_char) -> _| {
                let mut size = 0;
                checked(size_of(program, &mut size))?;
                let mut bytes = vec![0u8; size];
                checked(copy(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
            };
            let image = checked((nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()))
                .and_then(|()| read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN));
            let log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            _ = (nvrtc.nvrtcDestroyProgram)(&mut program);
            Ok(Compiled { image: image.map_err(|result| failed(result, &log))?, log })
        }
    }
}
