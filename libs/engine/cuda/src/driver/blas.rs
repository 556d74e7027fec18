//! Matrix multiplication by cuBLASLt. The library is column-major, so our row-major inputs × weightsᵀ is its weightsᵀ ×
//! inputs. That is also the only arrangement that it supports in fp8.

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Description, cublasLtMatmulDescAttributes_t as DescriptionAttribute,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute, cublasLtMatrixLayout_t as Layout,
    cublasLtReductionScheme_t, cublasStatus_t as Status, cudaDataType,
};
use gauntlet_engine::Fault;

use super::library::{functions, installed};
use super::{Context, DeviceBuffer};
use crate::encoding::Ptr;

/// The workspace size that the cuBLAS manual recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// `CUBLAS_OP_T`, which these bindings lack.
const TRANSPOSE: i32 = 1;
/// By default a split product may add up its parts in the type of its output, which for us may be bf16.
const REDUCTIONS: u32 = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
/// cuBLAS 12.4, in its own numbering of versions.
const LEAST_VERSION: usize = 120_400;

type In = *const c_void;

functions!(CublasLt {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Handle) -> Status;
    fn cublasLtDestroy(Handle) -> Status;
    fn cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(Layout) -> Status;
    fn cublasLtMatmulDescCreate(*mut Description, cublasComputeType_t, cudaDataType) -> Status;
    fn cublasLtMatmulDescSetAttribute(Description, DescriptionAttribute, In, usize) -> Status;
    fn cublasLtMatmulDescDestroy(Description) -> Status;
    fn cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, In, usize) -> Status;
    fn cublasLtMatmulPreferenceDestroy(Preference) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(Handle, Description, Layout, Layout, Layout, Layout, Preference, c_int, *mut Heuristic, *mut c_int) -> Status;
    fn cublasLtMatmul(
        Handle, Description, In, In, Layout, In, Layout, In, In, Layout, *mut c_void, Layout, *const Algorithm, *mut c_void, usize, *mut c_void,
    ) -> Status;
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlasShape {
    /// Whether the weights and inputs are fp8 rather than bf16.
    pub fp8: bool,
    /// Whether the sums are rounded to bf16.
    pub narrow_sums: bool,
    pub rows: usize,
    pub columns: usize,
    pub tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlasCall {
    pub shape: BlasShape,
    pub weights: Ptr<u8>,
    pub inputs: Ptr<u8>,
    pub sums: Ptr<u8>,
}

pub struct Blas {
    library: CublasLt,
    handle: Handle,
    workspace: DeviceBuffer,
    plans: HashMap<BlasShape, MatmulPlan>,
    /// The rows and columns of the matrices that have been declined at some number of tokens.
    declined: HashSet<[usize; 2]>,
    context: Arc<Context>,
}

// SAFETY: cuBLASLt takes its handles from any thread.
unsafe impl Send for Blas {}

struct MatmulPlan {
    description: Description,
    preference: Preference,
    /// The layouts of the weights, the inputs and the sums.
    layouts: [Layout; 3],
    algorithm: Option<Algorithm>,
}

fn checked(status: Status) -> Result<(), Fault> {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => Err(Fault::OutOfMemory),
        _ => Err(Fault::Lost(format!("{status:?}"))),
    }
}

impl Blas {
    /// Returns `None` if no release of the library that suits this version of the driver is installed.
    pub fn new(context: &Arc<Context>, driver: i32) -> Result<Option<Self>, Fault> {
        // SAFETY: it only returns a number.
        let is_recent = |library: &CublasLt| unsafe { (library.cublasLtGetVersion)() } >= LEAST_VERSION;
        let Some(library) = installed("cublasLt", driver).filter_map(CublasLt::of).find(is_recent) else {
            return Ok(None);
        };
        let (mut workspace, mut handle) = (DeviceBuffer::default(), null_mut());
        workspace.take::<u8>(context, WORKSPACE_BYTES)?;
        // SAFETY: it writes one handle.
        checked(unsafe { (library.cublasLtCreate)(&mut handle) })?;
        Ok(Some(Self {
            library,
            handle,
            workspace,
            plans: HashMap::new(),
            declined: HashSet::new(),
            context: context.clone(),
        }))
    }

    pub fn supports(&mut self, shape: BlasShape) -> Result<bool, Fault> {
        if !self.plans.contains_key(&shape) {
            let mut plan = MatmulPlan {
                description: null_mut(),
                preference: null_mut(),
                layouts: [null_mut(); 3],
                algorithm: None,
            };
            self.fill(&mut plan, shape).inspect_err(|_| self.destroy(&plan))?;
            let BlasShape { fp8, rows, columns, tokens, .. } = shape;
            if plan.algorithm.is_none() && self.declined.insert([rows, columns]) {
                tracing::warn!(
                    rows,
                    columns,
                    tokens,
                    fp8,
                    "cuBLASLt declines a product, so a slower kernel of ours takes it"
                );
            }
            self.plans.insert(shape, plan);
        }
        Ok(self.plans[&shape].algorithm.is_some())
    }

    /// [`Self::supports`] must have returned true for the call's shape.
    pub fn launch(&self, call: &BlasCall) -> Result<(), Fault> {
        let MatmulPlan { description, layouts: [weights, inputs, sums], algorithm, .. } = &self.plans[&call.shape];
        let (algorithm, at) = (algorithm.as_ref().expect("it is supported"), |of: Ptr<u8>| of.address() as *mut c_void);
        // SAFETY: the handles live as long as `self`. The two factors are read before it returns, and every other
        // pointer is the device's.
        checked(unsafe {
            (self.library.cublasLtMatmul)(
                self.handle,
                *description,
                from_ref(&1f32).cast(),
                at(call.weights),
                *weights,
                at(call.inputs),
                *inputs,
                from_ref(&0f32).cast(),
                at(call.sums),
                *sums,
                at(call.sums),
                *sums,
                algorithm,
                at(self.workspace.start()),
                WORKSPACE_BYTES,
                self.context.stream.cast(),
            )
        })
    }

    fn fill(
        &self,
        plan: &mut MatmulPlan,
        BlasShape { fp8, narrow_sums, rows, columns, tokens }: BlasShape,
    ) -> Result<(), Fault> {
        use cudaDataType::{CUDA_R_8F_E4M3, CUDA_R_16BF, CUDA_R_32F};
        let operands = if fp8 { CUDA_R_8F_E4M3 } else { CUDA_R_16BF };
        let sums = if narrow_sums { CUDA_R_16BF } else { CUDA_R_32F };
        let (library, matrices) =
            (&self.library, [(operands, columns, rows), (operands, columns, tokens), (sums, rows, tokens)]);
        // SAFETY: each handle is used only once it is made, each attribute has the size that the manual gives it, and the
        // heuristic is read only if it was written.
        unsafe {
            for (layout, (kind, inner, outer)) in plan.layouts.iter_mut().zip(matrices) {
                checked((library.cublasLtMatrixLayoutCreate)(layout, kind, inner as u64, outer as u64, inner as i64))?;
            }
            checked((library.cublasLtMatmulDescCreate)(
                &mut plan.description,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                CUDA_R_32F,
            ))?;
            checked((library.cublasLtMatmulPreferenceCreate)(&mut plan.preference))?;
            let MatmulPlan { description, preference, layouts: [weights, inputs, sums], .. } = *plan;
            let transpose = DescriptionAttribute::CUBLASLT_MATMUL_DESC_TRANSA;
            checked((library.cublasLtMatmulDescSetAttribute)(
                description,
                transpose,
                from_ref(&TRANSPOSE).cast(),
                size_of::<i32>(),
            ))?;
            let prefer = |attribute, value: In, bytes| {
                checked((library.cublasLtMatmulPreferenceSetAttribute)(preference, attribute, value, bytes))
            };
            prefer(
                PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                from_ref(&WORKSPACE_BYTES).cast(),
                size_of::<u64>(),
            )?;
            prefer(
                PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                from_ref(&REDUCTIONS).cast(),
                size_of::<u32>(),
            )?;

            let (mut best, mut found) = (MaybeUninit::<Heuristic>::uninit(), 0);
            let search = library.cublasLtMatmulAlgoGetHeuristic;
            match search(
                self.handle,
                description,
                weights,
                inputs,
                sums,
                sums,
                preference,
                1,
                best.as_mut_ptr(),
                &mut found,
            ) {
                Status::CUBLAS_STATUS_NOT_SUPPORTED => {}
                status => plan.algorithm = checked(status).map(|()| (found > 0).then(|| best.assume_init().algo))?,
            }
        }
        Ok(())
    }

    fn destroy(&self, MatmulPlan { description, preference, layouts, .. }: &MatmulPlan) {
        // SAFETY: each is destroyed once, if it was made.
        unsafe {
            for layout in layouts.iter().filter(|layout| !layout.is_null()) {
                _ = (self.library.cublasLtMatrixLayoutDestroy)(*layout);
            }
            _ = (!description.is_null()).then(|| (self.library.cublasLtMatmulDescDestroy)(*description));
            _ = (!preference.is_null()).then(|| (self.library.cublasLtMatmulPreferenceDestroy)(*preference));
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        self.plans.values().for_each(|plan| self.destroy(plan));
        if self.context.enter().is_ok() {
            // SAFETY: it is destroyed once, and waits for the device itself.
            _ = unsafe { (self.library.cublasLtDestroy)(self.handle) };
        }
    }
}
