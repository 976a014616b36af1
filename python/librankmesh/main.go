// Command librankmesh is built with -buildmode=c-shared into the library that
// the Python package loads. It only converts C's arguments; package bridge
// describes the functions. The interface is private to the package.
package main

// #include <stdint.h>
import "C"

import (
	"time"
	"unsafe"

	"github.com/rankmesh/rankmesh/python/internal/bridge"
)

func main() {}

func bytes(p unsafe.Pointer, n C.int64_t) []byte {
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*byte)(p), n)
}

//export rankmesh_call
func rankmesh_call(args unsafe.Pointer, argsLen C.int64_t, send unsafe.Pointer, sendLen C.int64_t, recv unsafe.Pointer, recvLen C.int64_t) C.int {
	return C.int(bridge.Call(bytes(args, argsLen), bytes(send, sendLen), bytes(recv, recvLen)))
}

//export rankmesh_command
func rankmesh_command(id C.int64_t, text *C.char, data unsafe.Pointer, dataLen C.int64_t) {
	bridge.Command(int64(id), C.GoString(text), bytes(data, dataLen))
}

//export rankmesh_wait
func rankmesh_wait(id, microseconds C.int64_t) C.int {
	return C.int(bridge.Wait(int64(id), time.Duration(microseconds)*time.Microsecond))
}

//export rankmesh_message
func rankmesh_message(id C.int64_t, buffer unsafe.Pointer, capacity C.int64_t) C.int64_t {
	message := bridge.Message(int64(id))
	copy(bytes(buffer, capacity), message)
	return C.int64_t(len(message))
}

//export rankmesh_reply
func rankmesh_reply(id C.int64_t, text *C.char) { bridge.Reply(int64(id), C.GoString(text)) }

//export rankmesh_cancel
func rankmesh_cancel(id C.int64_t, reason *C.char) { bridge.Cancel(int64(id), C.GoString(reason)) }

//export rankmesh_release
func rankmesh_release(id C.int64_t) C.int { return C.int(bridge.Release(int64(id))) }
