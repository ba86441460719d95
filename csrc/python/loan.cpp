// `Loan(value, home)` appends `value` to the list `home` when it is destroyed. A `__del__` would
// do the same, but Python runs signal handlers inside one and then discards their exceptions.
#include "interop/storage.h"
#include "python/call.h"

namespace restride::python {
namespace {

struct Loan {
  PyObject ob_base;
  PyObject* value;
  PyObject* home;
};

int initialise(Loan* self, PyObject* args, PyObject*) {
  PyObject *value, *home;
  if (!PyArg_UnpackTuple(args, "Loan", 2, 2, &value, &home)) return -1;
  Py_XSETREF(self->value, Py_NewRef(value));
  Py_XSETREF(self->home, Py_NewRef(home));
  return 0;
}

void destroy(Loan* self) {
  PyTypeObject* const type = Py_TYPE(self);
  if (!is_none(self->value) && self->home && PyList_Check(self->home)) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyList_Append(self->home, self->value);  // without memory for that, the value is lost
    PyErr_Restore(kind, error, traceback);
  }
  Py_XDECREF(self->value);
  Py_XDECREF(self->home);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMemberDef members[] = {
    {"value", T_OBJECT_EX, offsetof(Loan, value), 0, nullptr},
    {"home", T_OBJECT_EX, offsetof(Loan, home), 0, nullptr},
    {},
};
PyType_Slot slots[] = {
    interop::slot(Py_tp_new, PyType_GenericNew),
    interop::slot(Py_tp_init, initialise),
    interop::slot(Py_tp_dealloc, destroy),
    {Py_tp_members, members},
    {},
};
PyType_Spec spec = {"restride._core._native.Loan", sizeof(Loan), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

const Name kPop = "pop";
PyTypeObject* loan_class;  // set during the import

// shelves, key
PyObject* borrow(PyObject* const* args, Call& call) {
  PyObject* const shelf = PyObject_GetItem(args[0], args[1]);
  PyObject* const value = shelf ? PyObject_CallMethodNoArgs(call.keep(shelf), kPop) : nullptr;
  if (!value) return PyErr_Clear(), nullptr;
  call.keep(value);
  PyObject* const object = call.keep(loan_class->tp_alloc(loan_class, 0));
  auto* const loan = reinterpret_cast<Loan*>(object);
  loan->value = Py_NewRef(value), loan->home = Py_NewRef(shelf);
  return object;
}

}  // namespace

void bind_loan(nb::module_& module) {
  PyObject* const type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  loan_class = reinterpret_cast<PyTypeObject*>(type);
  module.attr("Loan") = nb::handle(type);
  add_function<borrow, 2>(module, "borrow");
}

}  // namespace restride::python
