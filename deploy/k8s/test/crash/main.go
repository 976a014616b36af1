// Command crash kills the container that it runs in, for the cluster test: the
// image has no shell.
package main

import (
	"log"
	"os"
	"syscall"
)

func main() {
	// Elsewhere, process 1 is not ours to end.
	if os.Getenv("KUBERNETES_SERVICE_HOST") == "" || os.Getenv("RANKMESH_JOB")+os.Getenv("RANKMESH_TARGET") == "" {
		log.Fatal("crash runs only in a container of the rankmesh chart")
	}
	// Process 1 is immune to SIGKILL from its own namespace. On SIGABRT Go's
	// runtime exits at once, and runs none of the program's code.
	first, err := os.FindProcess(1)
	if err == nil {
		err = first.Signal(syscall.SIGABRT)
	}
	if err != nil {
		log.Fatal(err)
	}
}
