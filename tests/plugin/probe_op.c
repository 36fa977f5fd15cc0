/* An operation that asks the server for whatever its arguments say:
 *   elements  of its one output, which it fills with zeros
 *   scratch   bytes, which it overwrites
 *   pipe      a named pipe that `run` opens, and reads to its end
 *   endless   makes `run` go on until nobody waits for it */

#include <qmm/plugin.h>
#include <qmm/version.h>
#include <sched.h>
#include <stdlib.h>

static int64_t Number(const QmmOpCall* call, const char* key) {
  const char* text = qmmFindArg(call->arguments, key);
  return text ? strtoll(text, NULL, 10) : 0;
}

static QmmCode Plan(void* op, const QmmOpCall* call, QmmError* error) {
  (void)op;
  const int64_t elements = Number(call, "elements");
  const QmmCode code = call->host->declare_output(call, QMM_DTYPE_F32, 1, &elements, error);
  return code ? code : call->host->reserve_scratch(call, Number(call, "scratch"), error);
}

static void Fill(QmmBuffer buffer, int byte, int64_t bytes) {
  if (bytes > 0) memset(buffer.data, byte, bytes);
}

static QmmCode Run(void* op, const QmmOpCall* call, QmmError* error) {
  (void)op;
  Fill(call->outputs[0]->values, 0, 4 * Number(call, "elements"));
  Fill(call->scratch, 0xFF, Number(call, "scratch"));
  const char* path = qmmFindArg(call->arguments, "pipe");
  if (path) {
    FILE* pipe = fopen(path, "r");
    if (!pipe) return qmmFail(error, QMM_NOT_FOUND, "cannot open %s", path);
    while (fgetc(pipe) != EOF) continue;
    (void)fclose(pipe);
  }
  QmmCode code = QMM_OK;
  while (code == QMM_OK && Number(call, "endless")) {
    code = call->host->check_live(call, error);
    sched_yield();
  }
  return code;
}

const QmmPluginInfo* qmmGetPluginInfo(void) {
  static const char* const keys[] = {"elements", "scratch", "pipe", "endless", NULL};
  static const QmmOpApi op = {sizeof op, "probe", keys, .plan = Plan, .run = Run};
  static const QmmOpApi* const ops[] = {&op};
  static const QmmPluginInfo info = {sizeof info, QMM_ABI_VERSION, "probe",    "1",
                                     QMM_RELEASE, QMM_COMMIT,      .ops = ops, .op_count = 1};
  return &info;
}
