# What `cmake --install` adds for `find_package(qmm)`.
