/* What Fortran cannot do itself: read the descriptor of an array of any type, and an MPI handle. */

#include <ISO_Fortran_binding.h>
#include <string.h>

#include "meshard/meshard.h"

#define MOST_DIMENSIONS 15

/* As in arguments.f90. */
typedef struct {
  meshard_view view; /* From the first element on, as if they were contiguous. */
  size_t element_bytes;
  int rank;
  int contiguous;
  int is_logical;
  int is_text;
  int is_allocated;
  int64_t extent[MOST_DIMENSIONS];
  int64_t stride_bytes[MOST_DIMENSIONS];
} Described;

static int is_logical(const CFI_cdesc_t* array) {
#ifdef CFI_type_Logical
  return (array->type & CFI_type_mask) == CFI_type_Logical;
#else
  return array->type == CFI_type_Bool;
#endif
}

static meshard_dtype dtype_of(const CFI_cdesc_t* array) {
  /* Not a switch, because some compilers give two of these one value. */
  const struct {
    CFI_type_t type;
    meshard_dtype dtype;
  } known[] = {{CFI_type_double, MESHARD_F64},        {CFI_type_float, MESHARD_F32},
               {CFI_type_int8_t, MESHARD_I8},         {CFI_type_int16_t, MESHARD_I16},
               {CFI_type_int32_t, MESHARD_I32},       {CFI_type_int64_t, MESHARD_I64},
               {CFI_type_float_Complex, MESHARD_C64}, {CFI_type_double_Complex, MESHARD_C128},
               {CFI_type_Bool, MESHARD_BOOL},         {CFI_type_char, MESHARD_U8},
               {CFI_type_struct, MESHARD_BYTES}};
  for (size_t index = 0; index < sizeof known / sizeof known[0]; ++index) {
    if (array->type == known[index].type) return known[index].dtype;
  }
  /* Wider logicals travel as integers. */
  if (is_logical(array) && array->elem_len == 2) return MESHARD_I16;
  if (is_logical(array) && array->elem_len == 4) return MESHARD_I32;
  if (is_logical(array) && array->elem_len == 8) return MESHARD_I64;
  return MESHARD_DTYPE_DEFAULT;
}

/* NOLINTBEGIN(misc-use-internal-linkage): Fortran calls these, and has no header. */

/* Returns 0 for an array of assumed size, whose last extent is -1. */
int meshard_fortran_describe(const CFI_cdesc_t* array, Described* described) {
  const meshard_dtype dtype = dtype_of(array);
  size_t count = 1;
  memset(described, 0, sizeof *described);
  described->element_bytes = array->elem_len;
  described->rank = (unsigned char)array->rank;
  described->contiguous = 1;
  described->is_logical = is_logical(array);
  described->is_text = dtype == MESHARD_U8;
  described->is_allocated = array->base_addr != NULL;
  /* Programs allocate what only the root needs on the root alone. Elsewhere its bounds are junk. */
  if (!described->is_allocated) {
    described->view = meshard_host_view(NULL, 0, dtype);
    return 1;
  }
  for (int dim = 0; dim < described->rank; ++dim) {
    const CFI_dim_t* along = &array->dim[dim];
    /* gfortran gives an empty dimension its upper bound less its lower, plus one. */
    const CFI_index_t extent = along->extent > 0 ? along->extent : 0;
    if (extent > 1 && (size_t)along->sm != count * array->elem_len) described->contiguous = 0;
    described->extent[dim] = extent;
    described->stride_bytes[dim] = along->sm;
    count *= (size_t)extent;
  }
  if (described->is_text || dtype == MESHARD_BYTES) count *= array->elem_len;
  if (count == 0) described->contiguous = 1;
  described->view = meshard_host_view(count > 0 ? array->base_addr : NULL, count, dtype);
  return described->rank < 1 || array->dim[described->rank - 1].extent != -1;
}

/* Between an array that has elements and a contiguous copy of it. */
void meshard_fortran_copy(const Described* array, char* dense, int into_dense) {
  int64_t index[MOST_DIMENSIONS] = {0};
  ptrdiff_t offset = 0;
  for (int dim = 0; dim < array->rank; dense += array->element_bytes) {
    char* element = (char*)array->view.data + offset;
    memcpy(into_dense ? dense : element, into_dense ? element : dense, array->element_bytes);
    for (dim = 0; dim < array->rank; ++dim) {
      offset += array->stride_bytes[dim];
      if (++index[dim] < array->extent[dim]) break;
      offset -= array->stride_bytes[dim] * array->extent[dim];
      index[dim] = 0;
    }
  }
}

/* `comm` is null for all ranks, and then MPI need not be running. */
meshard_status meshard_fortran_open(const int* comm, meshard_device device, const double* timeout,
                                    const char* name, const int* thread_level,
                                    meshard_context** context) {
  meshard_context_options options = MESHARD_CONTEXT_OPTIONS_INIT;
  int started = 0;
  int ended = 0;
  options.device = device;
  if (timeout != NULL) options.timeout = *timeout;
  options.name = name;
  if (thread_level != NULL) options.thread_level = *thread_level;
  if (comm == NULL) return meshard_context_start(NULL, NULL, &options, context);
  /* Converting a handle needs MPI. Without it, the call says what is wrong. */
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return meshard_context_create(started && !ended ? MPI_Comm_f2c(*comm) : MPI_COMM_WORLD, &options,
                                context);
}

meshard_status meshard_fortran_make_mpi_comm(const meshard_group* group, int* comm) {
  MPI_Comm made = MPI_COMM_NULL;
  const meshard_status status = meshard_group_make_mpi_comm(group, &made);
  if (status == MESHARD_OK) *comm = MPI_Comm_c2f(made);
  return status;
}

/* NOLINTEND(misc-use-internal-linkage) */
