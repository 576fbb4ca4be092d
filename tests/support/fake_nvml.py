"""A fake libnvidia-ml, under the real pynvml. A test changes a host's GPUs through files."""

import ctypes
import json
import os
import time
import uuid
from pathlib import Path

import pynvml

VARIABLE = "FAKE_NVML"
SUCCESS = 0
INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
TIMEOUT = 10
GPU_IS_LOST = 15
WRONG_VERSION = 25
LINK_COUNT = 18
MIN_LIMIT_MW = 200_000
MAX_LIMIT_MW = 1_200_000
CLUSTER = uuid.UUID("0f1e2d3c-4b5a-4978-8695-a4b3c2d1e0f0")
HEALTHY_GPU = {
    "error": SUCCESS,  # of every call
    "fields": {},  # by id, or by "id/link"
    "uncorrected": 0,
    "sram_worn": 0,
    "remapped": [0, 0, 0, 0],
    "throttles": 0,
    "fabric": {"state": 3, "status": 0, "healthMask": 0xAA},
}
_GPU_FIELDS = {91: LINK_COUNT, 230: 0}
_LINK_FIELDS = {165: 1, 208: 0, 211: 0, 213: 0, 214: 0, 219: 0, 221: 0}  # Blackwell has no 161 to 163


class FakeHost:
    """With no `clique`, its fabric is that of an eight-GPU host."""

    def __init__(self, directory, gpus=1, clique=None, root=True):
        self.directory, self.rack = Path(directory), f"{CLUSTER}.{clique}"
        self.directory.mkdir(parents=True)
        names = [f"GPU-{uuid.uuid5(CLUSTER, f'{directory}/{index}')}" for index in range(gpus)]
        self._state = {
            "clique": clique,
            "root": root,
            "gpus": [HEALTHY_GPU | {"uuid": name} for name in names],
        }
        self.environment = {VARIABLE: str(directory), "CUDA_VISIBLE_DEVICES": ",".join(names)}
        (self.directory / "xids").touch()
        for index in range(gpus):
            (self.directory / f"limits-{index}").write_text(f"{MAX_LIMIT_MW}\n")
        self.change(0)

    def change(self, gpu, **values):
        self._state["gpus"][gpu] |= values
        (self.directory / "new").write_text(json.dumps(self._state))
        (self.directory / "new").replace(self.directory / "state")

    def break_driver(self):
        (self.directory / "broken").touch()

    def xid(self, gpu, number):
        with (self.directory / "xids").open("a") as file:
            file.write(f"{gpu} {number}\n")

    def limits_w(self, gpu):
        """Return every power limit that `gpu` has had, oldest first."""
        return [int(line) / 1000 for line in (self.directory / f"limits-{gpu}").read_text().split()]


def install():
    pynvml._nvmlGetFunctionPointer_cache.clear()
    pynvml.nvmlLib = Library(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def _create_handle(index):
    return ctypes.cast(0x1000 + index, pynvml.c_nvmlDevice_t)


def _get_index(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value - 0x1000


def device_function(function):
    def call(self, handle, *arguments):
        gpu = self.read_state()["gpus"][_get_index(handle)] | {"index": _get_index(handle)}
        outputs = [getattr(argument, "_obj", argument) for argument in arguments]
        return gpu["error"] or function(self, gpu, *outputs) or SUCCESS

    return call


class Library:
    def __init__(self, directory):
        self._directory, self._registered, self._delivered_count = directory, set(), 0

    def read_state(self):
        return json.loads((self._directory / "state").read_text())

    def nvmlInitWithFlags(self, _):
        return pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH if (self._directory / "broken").exists() else SUCCESS

    def nvmlShutdown(self):
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.read_state()["gpus"])
        return SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.contents = _create_handle(index.value).contents
        return self.read_state()["gpus"][index.value]["error"]

    @device_function
    def nvmlDeviceGetUUID(self, gpu, text, _):
        text.value = gpu["uuid"].encode()

    @device_function
    def nvmlDeviceGetGpuFabricInfoV(self, gpu, info):
        if info.version != pynvml.nvmlGpuFabricInfo_v2:
            return WRONG_VERSION
        if gpu["fabric"] is None:
            return NOT_SUPPORTED
        clique = self.read_state()["clique"]
        info.clusterUuid[:], info.cliqueId = (bytes(16), 0) if clique is None else (CLUSTER.bytes, clique)
        for name, value in gpu["fabric"].items():
            setattr(info, name, value)
        return SUCCESS

    @device_function
    def nvmlDeviceGetFieldValues(self, gpu, _, entries):
        for entry in entries:
            number, link = entry.fieldId, entry.scopeId
            default = _GPU_FIELDS.get(number, _LINK_FIELDS.get(number))
            value = gpu["fields"].get(f"{number}/{link}", gpu["fields"].get(str(number), default))
            entry.value.ullVal = (
                0xDEAD_BEEF_DEAD_BEEF  # the bytes beyond the entry's value type are undefined
            )
            if value is None or link >= LINK_COUNT:
                entry.nvmlReturn = NOT_SUPPORTED if value is None else INVALID_ARGUMENT
            elif number in (91, 165, 230):
                entry.valueType, entry.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, value
            else:
                entry.valueType, entry.value.ullVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG, value

    @device_function
    def nvmlDeviceGetTotalEccErrors(self, gpu, kind, counter, count):
        count.value = gpu["uncorrected"] if (kind.value, counter.value) == (1, 0) else int(time.time())

    @device_function
    def nvmlDeviceGetSramEccErrorStatus(self, gpu, status):
        status.bThresholdExceeded = gpu["sram_worn"]

    @device_function
    def nvmlDeviceGetRemappedRows(self, gpu, *outputs):
        for output, value in zip(outputs, gpu["remapped"], strict=True):
            output.value = value

    @device_function
    def nvmlDeviceGetCurrentClocksEventReasons(self, gpu, reasons):
        reasons.value = gpu["throttles"]

    @device_function
    def nvmlDeviceGetPowerManagementLimitConstraints(self, _, minimum, maximum):
        minimum.value, maximum.value = MIN_LIMIT_MW, MAX_LIMIT_MW

    @device_function
    def nvmlDeviceGetPowerManagementLimit(self, gpu, limit):
        limit.value = int((self._directory / f"limits-{gpu['index']}").read_text().split()[-1])

    @device_function
    def nvmlDeviceSetPowerManagementLimit(self, gpu, limit):
        if not self.read_state()["root"] or not MIN_LIMIT_MW <= limit.value <= MAX_LIMIT_MW:
            return INVALID_ARGUMENT if self.read_state()["root"] else NO_PERMISSION
        with (self._directory / f"limits-{gpu['index']}").open("a") as file:
            file.write(f"{limit.value}\n")
        return SUCCESS

    def nvmlEventSetCreate(self, _):
        self._delivered_count = len(self._read_xids())  # earlier Xids are not delivered
        return SUCCESS

    @device_function
    def nvmlDeviceRegisterEvents(self, gpu, kinds, _):
        self._registered |= {gpu["index"]} if kinds.value & 0x8 else set()

    def nvmlEventSetWait_v2(self, _, data, milliseconds):
        for gpu, xid in self._read_xids()[self._delivered_count :]:
            self._delivered_count += 1
            if gpu in self._registered:
                data._obj.device, data._obj.eventType, data._obj.eventData = _create_handle(gpu), 0x8, xid
                return SUCCESS
        time.sleep(milliseconds.value / 1000)
        return TIMEOUT

    def _read_xids(self):
        return [tuple(map(int, line.split())) for line in (self._directory / "xids").read_text().splitlines()]
