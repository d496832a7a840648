target_sources(meshard PRIVATE
  host/adamw.cpp
  host/cast.cpp
  host/norm.cpp
  host/reduce.cpp
  launch.cpp
  public_cast.cpp
)
