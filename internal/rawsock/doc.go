// Package rawsock makes system calls on nonblocking sockets without telling
// Go's scheduler.
package rawsock
