//go:build !linux

package recorder

import "syscall"

func readSocket(syscall.RawConn) (acked uint64, backlogged, ok bool) { return 0, false, false }
